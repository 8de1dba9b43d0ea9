package attribute

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Distinct returns each visible device once, though a variable may name it twice or by its tiles.
func Distinct(devices []job.Occupancy, lookup func(string) (string, bool)) (distinct []job.Occupancy) {
	for _, o := range Visible(devices, lookup) {
		if !slices.ContainsFunc(distinct, func(other job.Occupancy) bool { return other.Index == o.Index }) {
			distinct = append(distinct, o)
		}
	}
	return distinct
}

// Entries returns the variable by which a job can be shown some of the devices that its caller sees, and how that
// names each, by index. It fails if it is not sure which those are, since a job must stay within its allocation.
func Entries(devices []job.Occupancy, lookup func(string) (string, bool)) (string, map[int]string, error) {
	visible := Distinct(devices, lookup)
	if len(visible) == 0 {
		return "", nil, nil
	}
	variable, list := innermost(devices, lookup)
	if variable == "" {
		return "", nil, fmt.Errorf("quench knows no variable that shows a job some %s devices", visible[0].Vendor)
	}
	if slices.ContainsFunc(list, func(entry string) bool { return strings.HasPrefix(entry, "MIG-") }) {
		return "", nil, errors.New(variable + " names MIG instances, and only whole GPUs can be reserved")
	}
	// CUDA's numbers are not the driver's, and a UUID means the same to both.
	byUUID := map[int]string{}
	for _, o := range visible {
		byUUID[o.Index] = o.UUID
	}
	if visible[0].Vendor == "nvidia" && namesEach(list, visible) {
		return variable, byUUID, nil
	}
	entries := map[int]string{}
	for _, entry := range list {
		only := func(key string) (string, bool) {
			if key == variable {
				return entry, true
			}
			return lookup(key)
		}
		switch meant := Distinct(devices, only); len(meant) {
		case 0: // The list ends at its first invalid entry.
			return variable, entries, nil
		case 1:
			entries[meant[0].Index] = strings.TrimPrefix(entries[meant[0].Index]+","+entry, ",")
		default:
			const text = "there is no telling which GPU %s=%s means, as the GPUs differ; " +
				"name them by UUID, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
			return "", nil, fmt.Errorf(text, variable, entry)
		}
	}
	return variable, entries, nil
}

// namesEach reports whether a list has a valid entry for each visible device, so that their order does not matter.
func namesEach(list []string, visible []job.Occupancy) bool {
	valid := map[string]bool{}
	for _, entry := range list {
		if _, err := strconv.ParseUint(entry, 10, 31); err != nil && !strings.HasPrefix(entry, "GPU-") {
			break
		}
		valid[entry] = true
	}
	return len(valid) >= len(visible)
}

// innermost returns the last variable that narrows the devices, with its entries.
// If none does, that is the vendor's first, with an entry for each device.
func innermost(devices []job.Occupancy, lookup func(string) (string, bool)) (variable string, list []string) {
	variables := variablesOf(devices[0].Vendor, lookup)
	for _, key := range slices.Backward(variables) {
		if value, set := lookup(key); set && value != "all" {
			return key, strings.Split(strings.ReplaceAll(value, " ", ""), ",")
		}
	}
	if len(variables) == 0 {
		return "", nil
	}
	all := Distinct(devices, lookup)
	if hierarchy, _ := lookup("ZE_FLAT_DEVICE_HIERARCHY"); hierarchy != "COMPOSITE" {
		all = byTile(all)
	}
	for i := range all {
		list = append(list, strconv.Itoa(i))
	}
	return variables[0], list
}
