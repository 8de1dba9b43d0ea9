package job

import (
	"slices"
	"time"
)

// Table says how processes map to the rows of a table, and rows to verdicts.
// An empty field takes its default.
type Table struct {
	// DB is a URL or a SQLite path. StatusCommand is asked instead of a database.
	DB            string `json:"db,omitempty"`
	StatusCommand string `json:"status_command,omitempty"`
	Table         string `json:"table,omitempty"`
	IDColumn      string `json:"id_column,omitempty"`
	StatusColumn  string `json:"status_column,omitempty"`
	Query         string `json:"query,omitempty"`
	// Ended are the statuses that end a job, and Finished those that a cancel
	// must not overwrite.
	Ended    []string `json:"ended,omitempty"`
	Finished []string `json:"finished,omitempty"`

	// Preset names the application whose defaults apply.
	Preset string `json:"preset,omitempty"`
	// Match is name, claim, env:KEY or arg:FLAG. AlsoMatch are further variables.
	Match     string   `json:"match,omitempty"`
	AlsoMatch []string `json:"also_match,omitempty"`
	Program   string   `json:"program,omitempty"`
	User      string   `json:"user,omitempty"`

	Settle    time.Duration `json:"settle_ns,omitempty"`
	Timeout   time.Duration `json:"timeout_ns,omitempty"`
	OnStopped string        `json:"on_stopped,omitempty"`
	Teardown  *Teardown     `json:"teardown,omitempty"`
	Notify    string        `json:"notify,omitempty"`
	// ReapFinished, unless zero, is how long a finished job may go on holding a GPU.
	ReapFinished time.Duration `json:"reap_finished_ns,omitempty"`

	// The rest is only for a watch, which asks no other node.
	Announce  bool          `json:"-"`
	OnLost    string        `json:"-"`
	LostAfter time.Duration `json:"-"`
}

// Authorities is whom a command asks about jobs, beyond quench's own records.
type Authorities struct {
	Tables []Table `json:"tables,omitempty"`
	// Optional means that a table which cannot be opened is left out, with a warning.
	Optional bool `json:"optional,omitempty"`
	// Only, unless empty, are the kinds of job to ask about and to sweep.
	Only []Kind `json:"only,omitempty"`
	// Ray is the dashboard's address, if the user gave it.
	Ray string `json:"ray,omitempty"`
	// Settle and Teardown are for the schedulers' jobs.
	Settle   time.Duration `json:"settle_ns"`
	Teardown *Teardown     `json:"teardown,omitempty"`
}

// Covers reports whether jobs of this kind are asked about.
func (a Authorities) Covers(kind Kind) bool { return len(a.Only) == 0 || slices.Contains(a.Only, kind) }
