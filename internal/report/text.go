// Package report writes what quench found, as text for people and as JSON for
// programs. Command lines, names and log lines are untrusted, so everything
// that came from outside passes through Escape.
package report

import (
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"
)

// commandWidth is how much of a command line a line of text shows.
const commandWidth = 120

// Escape makes text safe to show on a terminal, and keeps it on one line.
func Escape(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&out, `\x%02x`, text[0])
		case !unicode.IsGraphic(r):
			quoted := strconv.QuoteRuneToASCII(r)
			out.WriteString(quoted[1 : len(quoted)-1])
		default:
			out.WriteString(text[:size])
		}
		text = text[size:]
	}
	return out.String()
}

// Cut escapes text and shortens it to width characters.
func Cut(text string, width int) string {
	// No character takes more than UTFMax bytes, so the text beyond this point could never be shown.
	if keep := (width + 1) * utf8.UTFMax; len(text) > keep {
		text = text[:keep]
	}
	runes := []rune(Escape(text))
	if len(runes) <= width {
		return string(runes)
	}
	return string(runes[:max(width-3, 0)]) + "..."
}

// Bytes writes a size in binary units, or "?" for an unknown one.
func Bytes(n *int64) string {
	switch {
	case n == nil:
		return "?"
	case *n >= 1<<30:
		return fmt.Sprintf("%.1f GiB", float64(*n)/(1<<30))
	}
	return fmt.Sprintf("%d MiB", *n>>20)
}

// Age writes a length of time by its two largest units.
func Age(d time.Duration) string {
	switch s := int(max(d, 0).Seconds()); {
	case s < 60:
		return fmt.Sprintf("%ds", s)
	case s < 3600:
		return fmt.Sprintf("%dm%02ds", s/60, s%60)
	case s < 86400:
		return fmt.Sprintf("%dh%02dm", s/3600, s%3600/60)
	default:
		return fmt.Sprintf("%dd%02dh", s/86400, s%86400/3600)
	}
}

func processes(n int) string {
	if n == 1 {
		return "1 process"
	}
	return fmt.Sprintf("%d processes", n)
}

func join[T ~string](items []T) string {
	words := make([]string, len(items))
	for i, item := range items {
		words[i] = Escape(string(item))
	}
	return strings.Join(words, ", ")
}

// table writes rows with their columns aligned.
func table(w Page, indent string, rows [][]string) {
	aligned := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		fmt.Fprintln(aligned, indent+strings.Join(row, "\t"))
	}
	_ = aligned.Flush() // the caller's writer remembers a failure
}
