package attribute

import (
	"slices"
	"strconv"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Visible returns the devices that a job with this environment would use.
// Where a variable cannot be mapped to devices for sure, that is all of them.
func Visible(devices []job.Occupancy, lookup func(string) (string, bool)) []job.Occupancy {
	if len(devices) == 0 {
		return nil
	}
	// The first vendor is the one that computes; a later one drives the screen.
	otherVendor := func(o job.Occupancy) bool { return o.Vendor != devices[0].Vendor }
	devices = slices.DeleteFunc(slices.Clone(devices), otherVendor)
	order, _ := lookup("CUDA_DEVICE_ORDER")
	otherModel := func(o job.Occupancy) bool { return o.Name != devices[0].Name }
	// CUDA numbers the fastest GPU first, unless told otherwise.
	numbered := order == "PCI_BUS_ID" || !slices.ContainsFunc(devices, otherModel)
	for _, key := range variablesOf(devices[0].Vendor, lookup) {
		list, set := lookup(key)
		if !set {
			continue
		}
		// Level Zero counts tiles, unless it is told to count cards.
		hierarchy, _ := lookup("ZE_FLAT_DEVICE_HIERARCHY")
		if hierarchy != "COMPOSITE" && !strings.Contains(list, ".") {
			devices = byTile(devices)
		}
		devices = pick(devices, list, numbered)
		if len(devices) == 0 {
			break
		}
	}
	return devices
}

// variablesOf returns the variables by which a vendor's programs see only some devices. Each narrows the one before.
func variablesOf(vendor string, lookup func(string) (string, bool)) []string {
	if _, set := lookup("HIP_VISIBLE_DEVICES"); !set && vendor == "amd" { // HIP takes CUDA's in place of its own.
		return []string{"ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}
	}
	return map[string][]string{
		"nvidia": {"CUDA_VISIBLE_DEVICES"}, "intel": {"ZE_AFFINITY_MASK"}, "tpu": {"TPU_VISIBLE_CHIPS"},
		"amd": {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}, "gaudi": {"HABANA_VISIBLE_DEVICES"},
	}[vendor]
}

// VisibilityVars are all variables that have a say in which devices are visible.
func VisibilityVars() []string {
	return []string{
		"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
		"ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY", "TPU_VISIBLE_CHIPS", "HABANA_VISIBLE_DEVICES",
	}
}

// byTile repeats each device for each of its tiles.
func byTile(devices []job.Occupancy) (tiles []job.Occupancy) {
	for _, o := range devices {
		tiles = append(tiles, slices.Repeat([]job.Occupancy{o}, max(o.Tiles, 1))...)
	}
	return tiles
}

func pick(devices []job.Occupancy, list string, numbered bool) (picked []job.Occupancy) {
	for item := range strings.SplitSeq(list, ",") {
		item = strings.TrimSpace(item)
		if instance, named := strings.CutPrefix(item, "MIG-GPU-"); named { // This form names the instance's GPU.
			item, _, _ = strings.Cut("GPU-"+instance, "/")
		}
		i := slices.IndexFunc(devices, func(o job.Occupancy) bool {
			return strings.HasPrefix(item, "GPU-") && strings.HasPrefix(o.UUID, item)
		})
		ordinal, _, _ := strings.Cut(item, ".") // Intel adds the tile
		if n, err := strconv.Atoi(ordinal); err == nil && n >= 0 && n < len(devices) {
			if !numbered {
				return devices
			}
			i = n
		}
		switch {
		case item == "all" || strings.HasPrefix(item, "MIG-") || i < 0 && devices[0].UUID == "":
			return devices
		case i < 0: // the list ends at its first invalid entry
			return picked
		}
		picked = append(picked, devices[i])
	}
	return picked
}
