package service

import (
	"cmp"
	"encoding/json"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// auditLine is one line of the audit file: a receipt, with when, where and whose.
type auditLine struct {
	Time time.Time `json:"time"`
	Host string    `json:"host"`
	User string    `json:"user"`
	// GPUCount times Duration is the GPU time that the job has had since it was
	// known to have ended. Age is since its start.
	GPUCount int     `json:"gpu_count"`
	Duration float64 `json:"duration_seconds"`
	Age      float64 `json:"age_seconds"`
	job.Receipt
	GPUs []job.Fall `json:"gpus"`
}

// AuditLine returns the line for the stop of one job.
func AuditLine(host string, j job.Job, r job.Receipt) []byte {
	now := time.Now()
	since := func(t time.Time) float64 { return now.Sub(cmp.Or(t, now)).Round(time.Millisecond).Seconds() }
	// It holds only plain values, so it always encodes.
	line, _ := json.Marshal(auditLine{
		Time: now, Host: host, User: j.User, GPUCount: len(r.GPUs), Duration: since(j.EndedAt), Age: since(j.Started),
		Receipt: r, GPUs: append([]job.Fall{}, r.GPUs...),
	})
	return append(line, '\n')
}
