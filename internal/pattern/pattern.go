// Package pattern compiles regular expressions on first use, so that no command pays for another's at its start.
package pattern

import (
	"regexp"
	"sync"
)

// Lazy returns what gives the compiled expression. It panics then if that is malformed.
func Lazy(expression string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
}
