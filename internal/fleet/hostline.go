package fleet

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/pattern"
)

// maxSlots is the largest count that is not suspected of being a port.
const maxSlots = 1023

var (
	// pbsCPUs is what follows a host in PBS's exec_host: /0*4, or Torque's /0-3,7.
	pbsCPUs = pattern.Lazy(`/\d+(-\d+)?(,\d+(-\d+)?)*(\*\d+)?($|[+,])`)
	// boundCores is the last column of Grid Engine's PE_HOSTFILE.
	boundCores = pattern.Lazy(`^(UNDEFINED|<NULL>|\d+,\d+(:\d+,\d+)*)$`)
	// cpuList is the value of a setting such as slot=1:0-3,5.
	cpuList = pattern.Lazy(`^[0-9SCsc*:;,-]+$`)
)

// hostLine is what one line of a hostfile has said so far.
type hostLine struct {
	hosts []string
	// words counts the words that have named hosts.
	words      int
	user, port string
	// described means that a KEY=VALUE has stood on its own. A name after that may be a host or a property.
	described bool
}

// parseLine returns the hosts of a line, each with its user and port. A word that it does not understand is an error.
func parseLine(text string) ([]string, error) {
	text = strings.ReplaceAll(strings.ReplaceAll(text, " =", "="), "= ", "=")
	if rest, ok := strings.CutPrefix(text, "rank "); ok && strings.Contains(rest, "=") { // Open MPI's rank 0=n1 slot=0
		_, text, _ = strings.Cut(rest, "=")
	}
	words := splitOutsideBrackets(text, " ")
	if isGridEngineLine(words) {
		words = words[:1]
	}
	if len(words) > 1 && isNumber(words[0]) && !isNumber(words[1]) && !strings.Contains(words[1], "=") {
		words = words[1:] // uniq -c puts the count first.
	}
	var line hostLine
	for _, word := range words {
		before := len(line.hosts)
		if err := line.readWord(word); err != nil {
			return nil, err
		}
		if len(line.hosts) > before {
			line.words++
		}
	}
	return line.addresses()
}

// isGridEngineLine recognises HOST SLOTS QUEUE@HOST CORES, whose queue looks like a user.
func isGridEngineLine(words []string) bool {
	if len(words) < 3 || len(words) > 4 || !isNumber(words[1]) {
		return false
	}
	if len(words) == 4 {
		return boundCores().MatchString(words[3])
	}
	return strings.Contains(words[2], "@") && SameNode(words[0], words[2])
}

func (l *hostLine) readWord(word string) error {
	if strings.HasPrefix(word, "+") {
		return fmt.Errorf("%.80q is not a host name", word)
	}
	if prefix, err := netip.ParsePrefix(word); err == nil && prefix.Bits() >= 8 && !prefix.IsSingleIP() {
		return fmt.Errorf("%.80q is a network; list its hosts", word)
	}
	if key, value, ok := strings.Cut(word, "="); ok && len(l.hosts) > 0 && !strings.ContainsAny(key, ":,+") {
		l.described = true
		return l.readSetting(key, value)
	}
	for _, item := range splitOutsideBrackets(pbsCPUs().ReplaceAllString(word, ","), ",+") {
		if err := l.readItem(item); err != nil {
			return err
		}
	}
	return nil
}

// readItem reads a host with all that colons attach to it, as in n1:8:ifhn=ib0 and 16*n1:16*n2.
func (l *hostLine) readItem(item string) error {
	if strings.HasPrefix(item, sshScheme) {
		return l.readURI(item)
	}
	parts := splitAtColons(item)
	for i, part := range parts {
		key, value, isSetting := strings.Cut(part, "=")
		var err error
		switch {
		case isSetting && len(l.hosts) > 0:
			err = l.readSetting(key, value)
		case isNumber(part) && len(l.hosts) > 0:
			err = checkSlots(part)
		case i == 0 || strings.Contains(part, "*"):
			err = l.readHosts(withoutFactor(part))
		default:
			err = fmt.Errorf("%.80q in %.80q is neither a count nor KEY=VALUE", part, item)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// splitAtColons keeps an IPv6 address whole, and drops its brackets.
func splitAtColons(item string) []string {
	user, name := splitUser(item)
	inner, rest, _ := strings.Cut(strings.TrimPrefix(name, "["), "]")
	if _, err := netip.ParseAddr(inner); err != nil || rest != "" && rest[0] != ':' || strings.Contains(user, ":") {
		return strings.Split(item, ":")
	}
	parts := strings.Split(rest, ":")
	parts[0] = address{user: user, name: inner}.login()
	return parts
}

// withoutFactor drops the count from LSF's 16*n1, and from n1*16.
func withoutFactor(part string) string {
	before, after, found := strings.Cut(part, "*")
	switch {
	case found && isNumber(before):
		return after
	case found && isNumber(after):
		return before
	}
	return part
}

func checkSlots(count string) error {
	if n, err := strconv.Atoi(count); err != nil || n > maxSlots {
		return fmt.Errorf("%.20s may be a port or a count; write port=%.20[1]s or slots=%.20[1]s", count)
	}
	return nil
}

func (l *hostLine) readHosts(pattern string) error {
	more, err := Expand(pattern)
	switch {
	case err != nil:
		return err
	case len(more) == 0:
		return errors.New("a host name is missing")
	case l.described:
		return fmt.Errorf("%.80q follows a KEY=VALUE; if it is a host, give it a line of its own", pattern)
	case len(l.hosts)+len(more) > MaxHosts:
		return errTooMany
	}
	l.hosts = append(l.hosts, more...)
	return nil
}

func (l *hostLine) readURI(uri string) error {
	a := parseAddress(uri)
	if len(l.hosts) > 0 {
		return fmt.Errorf("give %.80q a line of its own", uri)
	}
	if err := l.readHosts(a.login()); err != nil || a.port == "" {
		return err
	}
	return l.readSetting("port", a.port)
}

func (l *hostLine) readSetting(key, value string) error {
	switch name := strings.ReplaceAll(strings.ToLower(key), "-", "_"); name {
	case "port", "ssh_port":
		port, err := strconv.ParseUint(value, 10, 16)
		if err != nil || port == 0 {
			return fmt.Errorf("%.40q is not a port", value)
		}
		return setOnce(&l.port, strconv.FormatUint(port, 10), "ports")
	case "user", "username", "user_name", "ssh_user":
		if checkHost(value+"@host") != nil {
			return fmt.Errorf("%.40q is not a user name", value)
		}
		return setOnce(&l.user, value, "users")
	case "binding", "ifhn", "mem", "memory", "gpu":
		return nil
	default:
		if !countsCPUs(name) {
			return fmt.Errorf("the setting %.40q is not known; remove it, or put it after a #", key)
		}
		if !cpuList().MatchString(value) && value != "auto" {
			return fmt.Errorf("%.40q is not a count or a list of CPUs", value)
		}
		return nil
	}
}

// countsCPUs reports whether a key is one of the many spellings of a node's size, such as max_slots.
func countsCPUs(key string) bool {
	known := []string{
		"slot", "slots", "count", "cpu", "cpus", "ncpus", "np", "ppn", "gpus", "ngpus",
		"board", "boards", "socket", "sockets", "core", "cores", "max", "per",
	}
	unknown := func(word string) bool { return !slices.Contains(known, word) }
	return !slices.ContainsFunc(strings.Split(key, "_"), unknown)
}

func setOnce(setting *string, value, plural string) error {
	if *setting != "" && *setting != value {
		return fmt.Errorf("it has two %s, %.40s and %.40s", plural, *setting, value)
	}
	*setting = value
	return nil
}

// addresses gives each host the line's user and port.
func (l *hostLine) addresses() ([]string, error) {
	if l.user == "" && l.port == "" {
		return l.hosts, nil
	}
	if l.words > 1 {
		return nil, errors.New("it does not say which host has the port or user; give each a line of its own")
	}
	var all []string
	for _, host := range l.hosts {
		a := parseAddress(host)
		a.port = l.port
		if l.user != "" {
			if err := setOnce(&a.user, l.user, "users"); err != nil {
				return nil, err
			}
		}
		all = append(all, a.String())
	}
	return all, nil
}
