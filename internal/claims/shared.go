package claims

import (
	"fmt"
	"os"
	"strings"
)

// CheckShared returns an error if this process has a folder for claims that the machine's first process has not.
func CheckShared() error {
	// Where either cannot be read, as under hidepid, nothing is known.
	own, _ := os.ReadFile("/proc/self/mountinfo")
	first, _ := os.ReadFile("/proc/1/mountinfo")
	if len(own) == 0 || len(first) == 0 || mountedAtDir(string(own)) == mountedAtDir(string(first)) {
		return nil
	}
	return fmt.Errorf("this process has a private %s, so a quench outside it will not see the claim", dir)
}

// mountedAtDir returns the device and folder of the topmost mount at dir, or "".
func mountedAtDir(mountinfo string) (source string) {
	const device, root, point = 2, 3, 4
	for line := range strings.Lines(mountinfo) {
		if fields := strings.Fields(line); len(fields) > point && fields[point] == dir {
			source = fields[device] + fields[root]
		}
	}
	return source
}
