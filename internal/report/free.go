package report

import (
	"fmt"

	"github.com/quench-run/quench/internal/job"
)

// Freed is what `free --json` prints: a receipt, and how each GPU stands after it.
type Freed struct {
	job.Receipt
	Free []FreeRow `json:"free"`
}

// FreeRow is one device. A figure is nil if the driver does not give it.
type FreeRow struct {
	Index int    `json:"index"`
	UUID  string `json:"uuid"`
	Free  *int64 `json:"memory_free_bytes"`
	Total *int64 `json:"memory_total_bytes"`
}

// NewFreed adds devices to a receipt.
func NewFreed(r job.Receipt, devices []job.Occupancy) Freed {
	f := Freed{Receipt: r, Free: []FreeRow{}}
	for _, d := range devices {
		row := FreeRow{Index: d.Index, UUID: d.UUID, Total: d.Total}
		if d.Used != nil && d.Total != nil {
			row.Free = new(*d.Total - *d.Used)
		}
		f.Free = append(f.Free, row)
	}
	return f
}

// Text writes the receipt, and ends with each GPU's free memory.
func (f Freed) Text(w Page) {
	Receipt(w, f.Receipt)
	if len(f.Free) == 0 {
		fmt.Fprintln(w, "no GPUs")
	}
	for _, row := range f.Free {
		if row.Free == nil {
			fmt.Fprintf(w, "GPU %d: free memory unknown\n", row.Index)
		} else {
			fmt.Fprintf(w, "GPU %d: %s of %s free\n", row.Index, Bytes(row.Free), Bytes(row.Total))
		}
	}
}
