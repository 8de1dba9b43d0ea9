package ray

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/records"
	"github.com/quench-run/quench/internal/textfile"
)

const maxToken = 1 << 20

// secret is a cluster's token, or the file that has it. It goes only to an address that its own user has chosen.
type secret struct {
	token, file string
	// other, if set, reads the file with the rights of this user, who is not the caller.
	other *Ray
	uid   int
}

// secretIn looks where Ray does, in the same order.
func secretIn(getenv func(string) string) secret {
	s := secret{token: strings.TrimSpace(getenv("RAY_AUTH_TOKEN"))}
	if home := getenv("HOME"); home != "" {
		s.file = path.Join(home, ".ray/auth_token")
	}
	s.file = cmp.Or(getenv("RAY_AUTH_TOKEN_PATH"), s.file)
	return s
}

// secretOf returns the raylet's own token and never the caller's, since the raylet has chosen the address.
func (r *Ray) secretOf(raylet *job.Process) secret {
	s := secretIn(raylet.Env.Get)
	switch {
	case !inOurNamespace(raylet): // A container's path would name a file of this machine.
		s.file = ""
	case s.file != "" && !path.IsAbs(s.file):
		s.file = "/proc/" + strconv.Itoa(raylet.PID) + "/cwd/" + s.file
	}
	if raylet.UID != os.Geteuid() {
		s.other = r
		s.uid = raylet.UID
	}
	return s
}

func (s secret) read() (string, error) {
	if s.file == "" {
		return "", errors.New("give --ray URL, with RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH set")
	}
	data, err := s.readFile()
	if err != nil {
		return "", fmt.Errorf("%q: %w", s.file, err)
	}
	// Ray takes the first line.
	line, _, _ := strings.Cut(string(data), "\n")
	token := strings.TrimSpace(line)
	if token == "" {
		return "", fmt.Errorf("%q is empty", s.file)
	}
	return token, nil
}

func (s secret) readFile() ([]byte, error) {
	if s.other == nil {
		return textfile.Read(s.file, maxToken)
	}
	return authority.ReadAs(s.other.machine, &job.Process{UID: s.uid}, func() ([]byte, error) {
		data, owner, err := records.Files{}.Read(s.file, maxToken)
		if err == nil && owner != s.uid {
			return nil, errors.New("it does not belong to the raylet's user")
		}
		return data, err
	})
}
