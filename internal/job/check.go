package job

// Status is how one check of a machine came out.
type Status string

// The statuses. Only StatusAttention makes a machine unhealthy.
const (
	StatusOK        Status = "ok"
	StatusInfo      Status = "info"
	StatusAttention Status = "attention"
)

// Check is one finding about a machine.
type Check struct {
	Host   string `json:"host"`
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Advice string `json:"advice,omitempty"`
}

// Driver is what NVIDIA's driver says of itself. What it does not say is empty.
type Driver struct {
	Version, Persistence string
	// Recovery is its word for what each GPU needs, by UUID.
	Recovery map[string]string
}

// Rung is one step in getting a GPU back.
type Rung string

// The rungs.
const (
	RungStop   Rung = "stop"
	RungReset  Rung = "reset"
	RungReload Rung = "reload"
	RungReboot Rung = "reboot"
	RungSysRq  Rung = "sysrq"
)

// Rungs returns the rungs from the mildest.
func Rungs() []Rung { return []Rung{RungStop, RungReset, RungReload, RungReboot, RungSysRq} }

// Step is one rung of a recovery, as planned or as taken.
type Step struct {
	Rung Rung `json:"rung"`
	// Stops are the jobs that it stops first, and Commands what it runs.
	Stops    []string `json:"stops"`
	Commands []string `json:"commands"`
	// BlockedBy are the jobs that it would hit, and that may be wanted.
	BlockedBy []string `json:"blocked_by"`
	// Result is empty in a plan.
	Result string `json:"result,omitempty"`
}

// RecoveryOutcome is how a recovery ended.
type RecoveryOutcome string

// The outcomes of a recovery.
const (
	RecoveryPlanned   RecoveryOutcome = "planned"
	RecoveryBack      RecoveryOutcome = "back"
	RecoveryRefused   RecoveryOutcome = "refused"
	RecoveryFailed    RecoveryOutcome = "failed"
	RecoveryRebooting RecoveryOutcome = "rebooting"
)

// Recovery is the plan, or the account, of getting one GPU back.
type Recovery struct {
	GPU     int             `json:"gpu"`
	Outcome RecoveryOutcome `json:"outcome"`
	// Problem is what is wrong with the GPU at the end; empty if it is back.
	Problem string   `json:"problem"`
	Steps   []Step   `json:"steps"`
	Advice  []string `json:"advice"`
}
