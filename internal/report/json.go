package report

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"unicode"
)

// JSON writes a value on one line. Beyond what JSON demands, it escapes the
// characters that a terminal would act on.
func JSON[T any](w io.Writer, value T) error {
	var plain bytes.Buffer
	encoder := json.NewEncoder(&plain)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return fmt.Errorf("encode the result: %w", err)
	}
	risky := func(r rune) bool { return r >= 0x7f && r <= 0xffff && !unicode.IsGraphic(r) }
	var safe []byte
	rest := plain.Bytes()
	for i := bytes.IndexFunc(rest, risky); i >= 0; i = bytes.IndexFunc(rest, risky) {
		r := bytes.Runes(rest[i:min(i+3, len(rest))])[0]
		safe = append(safe, rest[:i]...)
		safe = fmt.Appendf(safe, `\u%04x`, r)
		rest = rest[i+len(string(r)):]
	}
	if _, err := w.Write(append(safe, rest...)); err != nil {
		return fmt.Errorf("write the result: %w", err)
	}
	return nil
}
