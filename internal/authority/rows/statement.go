package rows

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

// quote quotes a name, which may be schema.table. SQLite gets backticks, as it
// would take an unknown name in double quotes for a string.
func (d dialect) quote(name string) string {
	mark := "`"
	if d == postgres {
		mark = `"`
	}
	parts := strings.Split(name, ".")
	for i, part := range parts {
		parts[i] = mark + strings.ReplaceAll(strings.Trim(part, "`\""), mark, mark+mark) + mark
	}
	return strings.Join(parts, ".")
}

// statement is SQL with its bound values.
type statement struct {
	text string
	// values are strings, and for SQLite integers too; database/sql takes any.
	values []any
	// used are the names that were found.
	used []string
}

// bind replaces each :name outside strings and comments by placeholders for
// that name's values, or by NULL if it has none. No value ever becomes a part of the text.
func (d dialect) bind(text string, named map[string][]string) (s statement) {
	var out strings.Builder
	for len(text) > 0 {
		n := d.tokenLength(text)
		token := text[:n]
		text = text[n:]
		values, ok := named[strings.TrimPrefix(token, ":")]
		if !ok || token[0] != ':' {
			out.WriteString(token)
			continue
		}
		if len(values) > 0 {
			s.used = append(s.used, token[1:])
		}
		var marks []string
		add := func(value any) {
			s.values = append(s.values, value)
			mark := "?"
			if d == postgres {
				mark = "$" + strconv.Itoa(len(s.values))
			}
			marks = append(marks, mark)
		}
		for _, value := range values {
			// A SQLite column with no type holds 7 and '7' as different things.
			n, isInteger := integer(value)
			if d == sqlite && isInteger && strings.HasPrefix(token, ":ids") {
				add(n)
			}
			add(value)
		}
		out.WriteString(cmp.Or(strings.Join(marks, ", "), "NULL"))
	}
	s.text = out.String()
	return s
}

func (s statement) uses(name string) bool { return slices.Contains(s.used, name) }

// tokenLength returns the length of the string, comment, cast or :name that
// text starts with, or 1.
func (d dialect) tokenLength(text string) int {
	through := func(from int, end string) int {
		if i := strings.Index(text[from:], end); i >= 0 {
			return from + i + len(end)
		}
		return len(text)
	}
	switch c := text[0]; {
	case c == '\'' || c == '"' || c == '`':
		for i := 1; i < len(text); i++ {
			if text[i] == '\\' && d == mariadb {
				i++
			} else if text[i] == c {
				return i + 1
			}
		}
		return len(text)
	case strings.HasPrefix(text, "--"):
		return through(2, "\n")
	case strings.HasPrefix(text, "/*"):
		return through(2, "*/")
	case strings.HasPrefix(text, "::"):
		return 2
	case c == ':':
		return len(text) - len(strings.TrimLeft(text[1:], "abcdefghijklmnopqrstuvwxyz_0123456789"))
	}
	return 1
}

// integer reads an integer that is written as a database would write it.
func integer(id string) (int64, bool) {
	n, err := strconv.ParseInt(id, 10, 64)
	return n, err == nil && strconv.FormatInt(n, 10) == id
}

// isUnsigned reports whether MySQL could have written an id from a BIGINT UNSIGNED, which goes beyond int64.
func isUnsigned(id string) bool {
	n, err := strconv.ParseUint(id, 10, 64)
	return err == nil && strconv.FormatUint(n, 10) == id
}
