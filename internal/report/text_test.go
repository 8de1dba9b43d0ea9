package report

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"
	"unicode"
)

func FuzzNothingUntrustedReachesTheTerminal(f *testing.F) {
	for _, seed := range []string{"plain é 漢", "\x1b[2J\a\r\n\t", "\u009b31m\u202egnp.exe", "\xff\x7f"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var encoded bytes.Buffer
		var back string
		if err := JSON(&encoded, text); err != nil || json.Unmarshal(encoded.Bytes(), &back) != nil || back != string([]rune(text)) {
			t.Errorf("%q came back from JSON as %q", text, back)
		}
		for _, shown := range []string{Escape(text), Cut(text, 10), strings.TrimSuffix(encoded.String(), "\n")} {
			if strings.ContainsFunc(shown, func(r rune) bool { return unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) }) {
				t.Errorf("%q is shown as %q", text, shown)
			}
		}
	})
}

func TestCut(t *testing.T) {
	long := strings.Repeat("é", 121)
	if Cut(long[2:], 120) != long[2:] || Cut(long, 120) != long[:2*117]+"..." {
		t.Error("120 characters stay whole, and more become 117 and three dots")
	}
}
