package report

import (
	"io"
	"slices"

	"github.com/quench-run/quench/internal/job"
)

// Page is where text for people goes, and in what style.
type Page struct {
	io.Writer
	Style
}

// Style is how text is written. JSON has none.
type Style struct {
	// Verbose adds evidence, tokens, UUIDs and rare advice.
	Verbose bool
	Colour  bool
}

// The colours, as a terminal numbers them.
const (
	red    = "31"
	green  = "32"
	yellow = "33"
)

func (s Style) paint(colour, text string) string {
	if !s.Colour || colour == "" {
		return text
	}
	return "\x1b[1;" + colour + "m" + text + "\x1b[0m"
}

// outcome writes the word that opens a receipt's last line.
func (s Style) outcome(o job.Outcome) string {
	colours := map[job.Outcome]string{job.Gone: green, job.Unverified: yellow, job.GPUHeld: red, job.Survivors: red}
	return s.paint(colours[o], Escape(string(o)))
}

// jobName writes a job's id. That of a run ends in a token, which only tells it from earlier runs of its name.
func (s Style) jobName(id string) string {
	if run := job.RunID(id); !s.Verbose && run.Valid() && run.Name() != "tag" {
		return run.Name()
	}
	return Escape(id)
}

// withoutColumn returns rows without the column that has this heading, unless the style is verbose.
func (s Style) withoutColumn(heading string, rows [][]string) [][]string {
	column := slices.Index(rows[0], heading)
	for i := range rows {
		if !s.Verbose {
			rows[i] = slices.Delete(rows[i], column, column+1)
		}
	}
	return rows
}
