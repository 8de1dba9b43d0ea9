package job

// Tenure says since when a pooled worker has claimed a row, in ticks since boot. It is zero for any other process.
type Tenure struct {
	// Latest is its latest claim, and First the first of those that it has made of that row without another between.
	// What has started at that tick or later has started under the claim.
	First  uint64 `json:"first"`
	Latest uint64 `json:"latest"`
}

// IsZero reports whether there has been no claim.
func (t Tenure) IsZero() bool { return t.Latest == 0 }

// After reports whether there has been a claim since an earlier look.
func (t Tenure) After(earlier Tenure) bool { return t.Latest > earlier.Latest }

// Covers reports whether a process has started under the claim.
func (t Tenure) Covers(id ID) bool { return id.Start >= t.First }
