package config

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// longest keeps sums of durations far from overflow.
const longest = 10 * 365 * 24 * time.Hour

// Duration is a length of time as people write it: 20s, 1h30m, 2d, or a bare
// number of seconds. It serves as a flag and in the configuration file, where
// being a struct keeps `grace = 20` from being read as nanoseconds.
type Duration struct{ time.Duration }

// ParseDuration reads a Duration.
func ParseDuration(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	d, err := time.ParseDuration(text)
	if err != nil {
		number, unit := text, time.Second
		if days, ok := strings.CutSuffix(text, "d"); ok {
			number = days
			unit = 24 * time.Hour
		}
		n, err := strconv.ParseFloat(number, 64)
		if err != nil || math.IsNaN(n) {
			return 0, fmt.Errorf("%q is not a duration; write it like 500ms, 20s, 1h30m or 2d", text)
		}
		d = time.Duration(max(min(n*float64(unit), float64(2*longest)), -1))
	}
	if d < 0 || d > longest {
		return 0, fmt.Errorf("the duration %q is not between 0 and 10 years", text)
	}
	return d, nil
}

// Set implements pflag.Value.
func (d *Duration) Set(text string) (err error) {
	d.Duration, err = ParseDuration(text)
	return err
}

// Type implements pflag.Value.
func (*Duration) Type() string { return "duration" }

func (d *Duration) String() string {
	if d.Duration == 0 {
		return "0"
	}
	text := d.Duration.String()
	if strings.HasSuffix(text, "m0s") {
		text = strings.TrimSuffix(text, "0s")
	}
	return text
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error { return d.Set(string(text)) }
