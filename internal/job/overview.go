package job

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Overview is the jobs and the devices of one moment.
type Overview struct {
	Jobs    []Job
	Devices []Occupancy
	// Errors are the drivers that failed.
	Errors []error
	// Unkillable are all processes that are dying and do not get any further, whether or not they are a job's.
	Unkillable []Diagnosis
}

// Named finds the devices in lists that are separated by commas. With "all", or no list, that is every one.
func (o Overview) Named(lists []string) (devices []Occupancy, err error) {
	if len(lists) == 0 {
		return o.Devices, nil
	}
	for name := range strings.SplitSeq(strings.Join(lists, ","), ",") {
		name = strings.TrimSpace(name)
		found := o.Devices
		if name == "" {
			return nil, Usage(errors.New("a GPU's name is empty; give indexes or UUIDs, as in 0,1"))
		}
		if name != "all" {
			d, err := o.Device(name)
			if err != nil {
				return nil, err
			}
			found = []Occupancy{*d}
		}
		for _, d := range found {
			if !slices.ContainsFunc(devices, func(other Occupancy) bool { return other.Index == d.Index }) {
				devices = append(devices, d)
			}
		}
	}
	return devices, nil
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
		return nil, Usage(errors.New("this machine has no GPU"))
	}
	return nil, Usage(fmt.Errorf("GPU %s is not exactly one of: %s", name, strings.Join(known, ", ")))
}
