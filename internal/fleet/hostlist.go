package fleet

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// MaxHosts is the most nodes that one command reaches.
const MaxHosts = 100_000

var errTooMany = fmt.Errorf("more than %d hosts", MaxHosts)

// Expand expands a list such as "n[01-03,7],login". It counts before it
// expands, so a list past the limit costs nothing.
func Expand(list string) (hosts []string, err error) {
	for _, pattern := range splitOutsideBrackets(list, ", \t") {
		parts, count, err := parsePattern(pattern)
		if err != nil {
			return nil, err
		}
		if len(hosts)+count > MaxHosts {
			return nil, errTooMany
		}
		names := []string{""}
		for _, p := range parts {
			names = p.appendTo(names)
		}
		if err := checkHost(names[0]); err != nil { // the rest differ only in digits
			return nil, err
		}
		hosts = append(hosts, names...)
	}
	return hosts, nil
}

func splitOutsideBrackets(list, separators string) []string {
	inside := false
	return strings.FieldsFunc(list, func(r rune) bool {
		inside = inside && r != ']' || r == '['
		return !inside && strings.ContainsRune(separators, r)
	})
}

// part is literal text followed by, optionally, a bracket of ranges.
type part struct {
	text   string
	ranges []span
}

type span struct{ low, high, width int }

func (p part) appendTo(prefixes []string) (names []string) {
	for _, prefix := range prefixes {
		if len(p.ranges) == 0 {
			names = append(names, prefix+p.text)
		}
		for _, r := range p.ranges {
			for n := r.low; n <= r.high; n++ {
				names = append(names, fmt.Sprintf("%s%s%0*d", prefix, p.text, r.width, n))
			}
		}
	}
	return names
}

func parsePattern(pattern string) (parts []part, count int, err error) {
	const longest = 1 << 20
	if len(pattern) > longest {
		return nil, 0, errors.New("a host pattern is longer than 1 MiB")
	}
	count = 1
	nameLength := 0
	for rest := pattern; rest != ""; {
		text, bracket, opened := strings.Cut(rest, "[")
		inside, after, closed := strings.Cut(bracket, "]")
		if opened != closed {
			return nil, 0, fmt.Errorf("%.80q has a [ with no ]", pattern)
		}
		p := part{text: text}
		size := 0
		for item := range strings.SplitSeq(inside, ",") {
			if !opened {
				size = 1
				break
			}
			r, ok := parseSpan(strings.TrimSpace(item))
			if !ok {
				return nil, 0, fmt.Errorf("%.80q has a bad range, %.40q", pattern, item)
			}
			p.ranges = append(p.ranges, r)
			size = min(size+r.high-r.low+1, MaxHosts+1)
		}
		count *= size
		if count > MaxHosts {
			return nil, 0, errTooMany
		}
		nameLength += len(text) + 1
		if nameLength > maxHostLength {
			return nil, 0, fmt.Errorf("%.80q is too long for a host name", pattern)
		}
		parts = append(parts, p)
		rest = after
	}
	return parts, count, nil
}

func parseSpan(item string) (span, bool) {
	const maxDigits = 18
	from, to, isRange := strings.Cut(item, "-")
	if !isRange {
		to = from
	}
	low, lowErr := strconv.ParseUint(from, 10, 60)
	high, highErr := strconv.ParseUint(to, 10, 60)
	valid := lowErr == nil && highErr == nil && low <= high && len(from) <= maxDigits
	return span{int(low), int(high), len(from)}, valid
}

// maxHostLength leaves room for a user beside the 253 characters of DNS.
const maxHostLength = 300

// checkHost refuses whatever ssh could take for an option, or hand to a shell
// through a ProxyCommand.
func checkHost(host string) error {
	user, name := splitUser(host)
	if strings.HasPrefix(user, "-") || strings.HasPrefix(name, "-") {
		return fmt.Errorf("the host %.80q starts with -", host)
	}
	plain := func(text string) bool {
		return text != "" && !strings.ContainsFunc(text, func(r rune) bool { return job.CheckName(string(r)) != nil })
	}
	if addr, err := netip.ParseAddr(name); err == nil {
		name = "address" + addr.Zone()
	}
	if !plain(name) || strings.Contains(host, "@") && !plain(strings.ReplaceAll(user, "@", "")) {
		return fmt.Errorf("%.80q is not a host name", host)
	}
	return nil
}

func splitUser(host string) (user, name string) {
	if i := strings.LastIndexByte(host, '@'); i >= 0 {
		return host[:i], host[i+1:]
	}
	return "", host
}
