package rows

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/authority"
	"github.com/quench-run/quench/internal/job"
)

// app is the runs table of one application.
type app struct {
	name, table, id, status string
	match                   []string
	// shape are columns that tell its table from another of that name.
	shape []string
	// A cancel writes the first of ended, as it is spelled here.
	ended, finished []string
	// starting, if set, sounds as if a job had not started, but is that of one whose process is being launched.
	starting string
	// also holds what a cancel must set too, by column, for the application to read the row.
	also map[string]string
	// fits, if set, reports whether one of its rows could have this id.
	fits func(id string) bool
	// fileMark is set if it is usual to have many of its SQLite files, all with the same ids. Each has this text.
	fileMark string
}

func isUUID(id string) bool { return uuidForms(id) != nil }

// apps is the one table of them. Each row follows its source.
func apps() []app {
	return []app{
		// SqlRun in mlflow/store/tracking/dbmodels/models.py. A project's run has the variable from its start.
		{
			name: "mlflow", table: "runs", id: "run_uuid", status: "status", shape: []string{"run_uuid"},
			match: []string{"env:MLFLOW_RUN_ID"}, ended: []string{"KILLED"}, finished: []string{"FINISHED", "FAILED"},
			fits: isUUID,
		},
		// TrialModel in optuna/storages/_rdb/models.py. It has no state for a cancel.
		{
			name: "optuna", table: "trials", id: "trial_id", status: "state", shape: []string{"trial_id"},
			ended: []string{"FAIL"}, finished: []string{"COMPLETE", "PRUNED"},
			also: map[string]string{"datetime_complete": "CURRENT_TIMESTAMP"},
			fits: authority.IsNumber, fileMark: "CREATE TABLE trials",
		},
		// Task in celery/backends/database/models.py. The result of a revoked task is read as an exception.
		{
			name: "celery", table: "celery_taskmeta", id: "task_id", status: "status", shape: []string{"task_id"},
			ended: []string{"REVOKED"}, finished: []string{"SUCCESS", "FAILURE"},
			also: map[string]string{"result": "NULL"},
		},
		// FlowRun in prefect/server/database/orm_models.py, and StateType. Prefect goes by a state record in another
		// table, so a flow that is being launched sets its row to RUNNING again.
		{
			name: "prefect", table: "flow_run", id: "id", status: "state_type", shape: []string{"state_type"},
			match: []string{"env:PREFECT__FLOW_RUN_ID"},
			ended: []string{"CANCELLED", "CANCELLING"}, finished: []string{"COMPLETED", "FAILED", "CRASHED"},
			also: map[string]string{"state_name": "'Cancelled'"},
			fits: isUUID, starting: "PENDING",
		},
		// RunsTable in dagster/_core/storage/runs/schema.py, and DagsterRunStatus.
		{
			name: "dagster", table: "runs", id: "run_id", status: "status", shape: []string{"run_id", "run_body"},
			ended: []string{"CANCELED", "CANCELING"}, finished: []string{"SUCCESS", "FAILURE"},
			fits: isUUID,
		},
		// TaskInstanceState in airflow/utils/state.py. A running task is stopped by marking it as failed.
		{
			name:   "airflow",
			table:  "task_instance",
			id:     "dag_id,run_id,task_id",
			status: "state",
			shape:  []string{"dag_id", "task_id"},
			match:  []string{"env:AIRFLOW_CTX_DAG_ID", "env:AIRFLOW_CTX_DAG_RUN_ID", "env:AIRFLOW_CTX_TASK_ID"},
			ended: []string{
				"failed",
				"shutdown",
			},
			finished: []string{"success", "skipped", "upstream_failed", "removed"},
			fits:     func(id string) bool { return strings.Contains(id, idSeparator) },
		},
	}
}

// Presets returns the names of the applications.
func Presets() (names []string) {
	for _, a := range apps() {
		names = append(names, a.name)
	}
	return names
}

func appNamed(preset string) (app, bool) {
	for _, a := range apps() {
		if strings.EqualFold(a.name, preset) {
			return a, true
		}
	}
	return app{}, false
}

// WithPreset fills in what a table's settings leave to its application.
func WithPreset(spec job.Table) (job.Table, error) {
	if spec.Preset == "" {
		return spec, nil
	}
	a, known := appNamed(spec.Preset)
	if !known {
		return spec, fmt.Errorf("--preset %.40q is none of: %s", spec.Preset, strings.Join(Presets(), ", "))
	}
	spec.Table = cmp.Or(spec.Table, a.table)
	spec.IDColumn = cmp.Or(spec.IDColumn, a.id)
	spec.StatusColumn = cmp.Or(spec.StatusColumn, a.status)
	if spec.Match == "" && a.match == nil {
		spec.Match = byClaim
	} else if spec.Match == "" {
		spec.Match = a.match[0]
		spec.AlsoMatch = a.match[1:]
	}
	if spec.Ended == nil {
		spec.Ended = a.ended
	}
	if spec.Finished == nil {
		spec.Finished = a.finished
	}
	return spec, nil
}

// appOf returns the application that a table with these columns is of, or nil.
func appOf(spec job.Table, columns []string) *app {
	name := strings.Trim(spec.Table[strings.LastIndexByte(spec.Table, '.')+1:], "`\"")
	lacks := func(column string) bool { return !slices.Contains(columns, column) }
	for _, a := range apps() {
		shaped := strings.EqualFold(name, a.table) && !slices.ContainsFunc(a.shape, lacks)
		if (shaped || strings.EqualFold(spec.Preset, a.name)) && strings.EqualFold(spec.StatusColumn, a.status) {
			return &a
		}
	}
	return nil
}

// word is the status that a cancel writes: the first of the user's that the application can read, or its own.
func (a *app) word(ended []string) string {
	known := slices.Concat(a.ended, a.finished)
	for _, wanted := range ended {
		if i := slices.IndexFunc(known, func(status string) bool { return normal(status) == wanted }); i >= 0 {
			return known[i]
		}
	}
	return a.ended[0]
}

func (a *app) isFinal(status string) bool {
	return slices.Contains(normalAll(slices.Concat(a.ended, a.finished), nil), normal(status))
}
