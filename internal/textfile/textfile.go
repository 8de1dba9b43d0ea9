// Package textfile reads the files that users write.
package textfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"
	"unicode/utf16"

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
	return toUTF8(data), err
}

// toUTF8 decodes what Windows editors write, going by the byte order mark.
func toUTF8(data []byte) []byte {
	var order binary.ByteOrder
	switch {
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	default:
		return bytes.TrimPrefix(data, []byte("\ufeff"))
	}
	units := make([]uint16, 0, len(data)/2)
	for i := 2; i+1 < len(data); i += 2 {
		units = append(units, order.Uint16(data[i:]))
	}
	return []byte(string(utf16.Decode(units)))
}
