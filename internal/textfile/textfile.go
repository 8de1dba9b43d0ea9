// Package textfile reads the files that users write.
package textfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/quench-run/quench/internal/bounded"
)

const readLimit = 2 * time.Second

// Read reads a text file that a user wrote, within a deadline and a size.
// It returns UTF-8 without a byte order mark.
func Read(path string, limit int64) ([]byte, error) {
	data, err := bounded.Call(new(bounded.Gate), readLimit, func() ([]byte, error) {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		return io.ReadAll(io.LimitReader(file, limit+1))
	})
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, pathErr.Err // the caller names the file
	}
	if int64(len(data)) > limit {
		return nil, fmt.Errorf("larger than the limit of %d MiB", limit>>20)
	}
	if err != nil {
		return nil, err
	}
	// Windows editors write a byte order mark, and sometimes UTF-16. A file
	// without a mark passes unchanged, even if it is not valid UTF-8.
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return text, err
}
