package fleet

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/quench-run/quench/internal/textfile"
)

const (
	maxHostfile = 64 << 20
	// maxExpansion bounds the work for a file of overlapping ranges.
	maxExpansion = 20 * MaxHosts
)

// ReadHostfile returns each node of a hostfile once.
func ReadHostfile(path string) ([]string, error) {
	data, err := textfile.Read(path, maxHostfile)
	if err != nil {
		return nil, fmt.Errorf("hostfile %s: %w", path, err)
	}
	hosts, err := parseHostfile(string(data))
	if err != nil {
		return nil, fmt.Errorf("hostfile %s: %w", path, err)
	}
	return hosts, nil
}

func parseHostfile(text string) ([]string, error) {
	var set hostSet
	var number, expanded int
	seen := map[string]bool{}
	for line := range strings.Lines(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)) {
		number++
		line, _, _ = strings.Cut(line, "#")
		// Files that were joined have a byte order mark in the middle.
		line = strings.Join(strings.Fields(strings.TrimPrefix(line, "\ufeff")), " ")
		if seen[line] {
			continue
		}
		seen[line] = true
		hosts, err := parseLine(line)
		set.add(hosts...)
		expanded += len(hosts)
		if err == nil && (len(set.hosts) > MaxHosts || expanded > maxExpansion) {
			err = errTooMany
		}
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
	}
	return set.hosts, nil
}

func isNumber(word string) bool { return word != "" && strings.Trim(word, "0123456789") == "" }

// identity holds only the parts of a host's name that tell nodes apart.
type identity struct{ user, short, domain, port string }

func identify(host string) identity {
	a := parseAddress(host)
	name := strings.TrimSuffix(strings.ToLower(a.name), ".")
	if _, err := netip.ParseAddr(name); err == nil {
		return identity{user: a.user, short: name, port: a.port}
	}
	short, domain, _ := strings.Cut(name, ".")
	// HOST-hsn0 is the same node, by its high-speed network.
	return identity{a.user, strings.TrimSuffix(short, "-hsn0"), domain, a.port}
}

// SameNode reports whether two names are for one machine, as far as names tell.
func SameNode(a, b string) bool {
	x, y := identify(a), identify(b)
	return x.short == y.short && (x.domain == y.domain || x.domain == "" || y.domain == "")
}

// hostSet keeps the first spelling of each node, in order.
type hostSet struct {
	hosts []string
	// domains holds, for each node without its domain, the domains seen.
	domains map[identity]map[string]bool
	// merged holds each full name that has been taken for an earlier bare one.
	merged map[identity]string
}

func (s *hostSet) add(hosts ...string) {
	if s.domains == nil {
		s.domains = map[identity]map[string]bool{}
		s.merged = map[identity]string{}
	}
	for _, host := range hosts {
		id := identify(host)
		key := identity{user: id.user, short: id.short, port: id.port}
		seen := s.domains[key]
		if seen == nil {
			seen = map[string]bool{}
			s.domains[key] = seen
		}
		// A bare n1 may be the same node as n1.a or as n1.b, but those two are different nodes.
		known := seen[id.domain] || len(seen) > 0 && id.domain == "" || len(seen) == 1 && seen[""]
		if known && !seen[id.domain] && id.domain != "" {
			s.merged[key] = host
		}
		seen[id.domain] = true
		// With a second domain, there is no telling which of them the bare name has stood for.
		if first := s.merged[key]; !known && first != "" {
			s.hosts = append(s.hosts, first)
			delete(s.merged, key)
		}
		if !known {
			s.hosts = append(s.hosts, host)
		}
	}
}

// domainsOf counts the domains in which a short name has been seen.
func (s *hostSet) domainsOf(host string) (count int) {
	for domain := range s.domains[identity{short: identify(host).short}] {
		if domain != "" {
			count++
		}
	}
	return count
}
