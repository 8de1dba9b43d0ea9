package job

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// Overview is the jobs and the devices of one moment.
type Overview struct {
	Jobs    []Job
	Devices []Occupancy
	// Errors are the drivers that failed.
	Errors []error
}

// Device finds a device by its index, its UUID, or the start of that.
func (o Overview) Device(name string) (*Occupancy, error) {
	var matches []*Occupancy
	var known []string
	_, notIndex := strconv.Atoi(name)
	for i := range o.Devices {
		d := &o.Devices[i]
		if strconv.Itoa(d.Index) == name || d.UUID == name {
			return d, nil
		}
		if notIndex != nil && strings.HasPrefix(d.UUID, name) {
			matches = append(matches, d)
		}
		known = append(known, strings.TrimSpace(fmt.Sprintf("%d %s", d.Index, d.UUID)))
	}
	switch {
	case len(matches) == 1:
		return matches[0], nil
	case len(o.Errors) > 0:
		const text = "%w; without the driver's answer a GPU can be named only by its index"
		return nil, fmt.Errorf(text, errors.Join(o.Errors...))
	case len(known) == 0:
		return nil, Usage(errors.New("--gpu: this machine has no GPU"))
	}
	return nil, Usage(fmt.Errorf("--gpu %s is not exactly one of: %s", name, strings.Join(known, ", ")))
}
