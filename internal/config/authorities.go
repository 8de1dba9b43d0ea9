package config

import (
	"cmp"
	"os"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

const defaultLostAfter = 30 * time.Second

// Table is one [[table]]. Its keys are the flags of the same names.
type Table struct {
	DB            string    `toml:"db"`
	StatusCommand string    `toml:"status_command"`
	Table         string    `toml:"table"`
	IDColumn      string    `toml:"id_column"`
	StatusColumn  string    `toml:"status_column"`
	Query         string    `toml:"query"`
	Ended         []string  `toml:"ended"`
	Finished      []string  `toml:"finished"`
	Preset        string    `toml:"preset"`
	Match         string    `toml:"match"`
	AlsoMatch     []string  `toml:"also_match"`
	Program       string    `toml:"program"`
	User          string    `toml:"user"`
	Settle        Duration  `toml:"settle"`
	DBTimeout     Duration  `toml:"db_timeout"`
	OnStopped     string    `toml:"on_stopped"`
	Teardown      string    `toml:"teardown"`
	Notify        string    `toml:"notify"`
	ReapFinished  Duration  `toml:"reap_finished"`
	Announce      bool      `toml:"announce"`
	OnLost        string    `toml:"on_lost"`
	LostAfter     *Duration `toml:"lost_after"`
}

// Spec returns the table as the engine takes it. A db of "$NAME" is that
// variable, so that a password need not be in the file.
func (t Table) Spec(teardown *job.Teardown) job.Table {
	if name, ok := strings.CutPrefix(t.DB, "$"); ok && os.Getenv(strings.Trim(name, "{}")) != "" {
		t.DB = os.Getenv(strings.Trim(name, "{}"))
	}
	lostAfter := cmp.Or(t.LostAfter, &Duration{defaultLostAfter})
	return job.Table{
		Preset: t.Preset, AlsoMatch: t.AlsoMatch, ReapFinished: t.ReapFinished.Duration,
		Announce: t.Announce, OnLost: t.OnLost, LostAfter: lostAfter.Duration,
		DB: t.DB, StatusCommand: t.StatusCommand, Table: t.Table, IDColumn: t.IDColumn, StatusColumn: t.StatusColumn,
		Query: t.Query, Ended: t.Ended, Finished: t.Finished, Match: t.Match, Program: t.Program, User: t.User,
		Settle: t.Settle.Duration, Timeout: t.DBTimeout.Duration,
		OnStopped: t.OnStopped, Teardown: teardown, Notify: t.Notify,
	}
}

// Schedulers is [schedulers].
type Schedulers struct {
	Settle   Duration `toml:"settle"`
	Ray      string   `toml:"ray"`
	Teardown string   `toml:"teardown"`
}

// Watch is [watch].
type Watch struct {
	Interval          Duration `toml:"interval"`
	SchedulerInterval Duration `toml:"scheduler_interval"`
	MaxStops          int      `toml:"max_stops"`
	Metrics           string   `toml:"metrics"`
	Audit             string   `toml:"audit"`
	OnAlert           string   `toml:"on_alert"`
}
