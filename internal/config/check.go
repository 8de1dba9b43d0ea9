package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// checkValues refuses the settings that would silently spare or end the wrong thing.
// The file has been decoded already, so it is known to be well formed.
func checkValues(data []byte) error {
	var parser unstable.Parser
	for parser.Reset(data); parser.NextExpression(); {
		if err := checkNode(&parser, parser.Expression()); err != nil {
			return err
		}
	}
	return nil
}

func checkNode(parser *unstable.Parser, node *unstable.Node) error {
	if node.Kind == unstable.KeyValue {
		var key *unstable.Node
		for keys := node.Key(); keys.Next(); {
			key = keys.Node()
		}
		if err := checkSetting(strings.ToLower(string(key.Data)), node.Value()); err != nil {
			return fmt.Errorf("line %d: %w", parser.Shape(key.Raw).Start.Line, err)
		}
	}
	// A table may be written inline.
	for children := node.Children(); children.Next(); {
		if err := checkNode(parser, children.Node()); err != nil {
			return err
		}
	}
	return nil
}

func checkSetting(key string, value *unstable.Node) error {
	var items []string
	for children := value.Children(); children.Next(); {
		items = append(items, string(children.Node().Data))
	}
	switch key {
	case "shared_daemons":
		return checkDaemons(items)
	case "ended":
		if slices.ContainsFunc(items, func(status string) bool { return strings.Contains(status, ",") }) {
			return errors.New(`ended takes one status in each string, as in ["cancelled", "failed"]`)
		}
		return CheckEnded(items)
	case "max_stops":
		if strings.HasPrefix(string(value.Data), "-") {
			return errors.New("max_stops cannot be negative; 0 is no limit")
		}
	}
	return nil
}

func checkDaemons(names []string) error {
	for _, name := range names {
		// A program may retitle itself, as "tmux: server" does.
		if name == "" || strings.ContainsAny(strings.Replace(name, ": ", "", 1), "/*?, \t") {
			const text = "shared_daemons takes the names of programs or scripts, such as \"ollama\", " +
				"with no path, pattern or argument; %q would spare nothing"
			return fmt.Errorf(text, name)
		}
	}
	return nil
}

// CheckEnded refuses a list of statuses that has none.
func CheckEnded(statuses []string) error {
	blank := func(status string) bool { return strings.TrimSpace(status) == "" }
	if len(statuses) == 0 || slices.ContainsFunc(statuses, blank) {
		return errors.New("ended has an empty status, or none; list those that end a job, or leave it out")
	}
	return nil
}
