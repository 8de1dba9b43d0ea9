package claims

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/bounded"
)

// CheckShared returns an error if this process has a folder for claims that the machine's first process has not.
func CheckShared() error {
	// Where either cannot be read, as under hidepid, nothing is known.
	own, first := mountsOf("self"), mountsOf("1")
	if own == "" || first == "" || mountedAtDir(own) == mountedAtDir(first) {
		return nil
	}
	return fmt.Errorf("this process has a private %s, so a quench outside it will not see the claim", dir)
}

// mountsOf returns a process's mountinfo, or "". The read waits for any change of mounts that is under way.
func mountsOf(process string) string {
	read := func() ([]byte, error) { return os.ReadFile("/proc/" + process + "/mountinfo") }
	text, _ := bounded.Call(new(bounded.Gate), time.Second, read)
	return string(text)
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
