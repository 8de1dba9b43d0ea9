package job

import (
	"context"
	"strconv"
	"strings"
	"time"
)

// Stage is how far one node has come with a job that it has held. Boards store these words.
type Stage string

// The stages.
const (
	// Held means that the job has processes there, and StopBegun that their stop has begun.
	Held      Stage = "held"
	StopBegun Stage = "stopping"
	// StopEnded comes with a receipt, whatever its outcome.
	StopEnded Stage = "stopped"
	// Left means that its processes have ended by themselves, and Lost that its row has been reported for that.
	Left Stage = "left"
	Lost Stage = "lost"
)

// Post is one watch, as a board knows it.
type Post struct {
	// Key tells it from other watches, and Place its machine from others of the same name.
	Key, Place string
	Host, User string
	// Table names what it watches, and Beat is how often it writes.
	Table    string
	Beat     time.Duration
	LastSeen time.Time
}

// PostKey returns the key of a watch. setup stands for all else that tells it from other watches.
func PostKey(setup string, users Users) string {
	if users.All {
		return setup + "*"
	}
	return setup + "/" + strconv.Itoa(users.UID)
}

// Includes reports whether a watch differs from another only by covering all users.
func (p Post) Includes(other Post) bool {
	setup, _, narrow := strings.Cut(other.Key, "/")
	return narrow && p.Key == setup+"*"
}

// Silent reports whether a watch has missed several beats.
func (p Post) Silent(now time.Time) bool { return now.Sub(p.LastSeen) > 5*p.Beat }

// Holding is what one watch has announced of one job.
type Holding struct {
	ID    string
	By    Post
	Stage Stage
	// Receipt is set at the stage StopEnded.
	Receipt *Receipt
	Updated time.Time
}

// Holds reports whether the node may still have processes of the job.
func (h Holding) Holds() bool {
	return h.Stage != Left && h.Stage != Lost && (h.Receipt == nil || h.Receipt.LeftOpen())
}

// Notice is what a board says of one job, or of all. Its times are by the board's own clock.
type Notice struct {
	Now      time.Time
	Posts    []Post
	Holdings []Holding
}

// Board is an authority that has room for watches on all nodes to say what they hold.
type Board interface {
	// Announce writes a heartbeat, and these changes.
	Announce(ctx context.Context, by Post, changes []Holding) error
	// Own returns what a watch has announced before it was restarted.
	Own(ctx context.Context, by Post) (Notice, error)
	// Holders returns the holdings of one job, and the watches that are silent.
	// Where nothing was ever announced, there are none.
	Holders(ctx context.Context, id string) (Notice, error)
	// Prune removes what is long past.
	Prune(ctx context.Context) error
	// ReportLost runs the user's statement for a job whose processes have ended while it is wanted.
	ReportLost(ctx context.Context, id, host string, exitCode *int) error
	// Canonical returns the one spelling of an id that holdings have.
	Canonical(id string) string
	// Spellings returns the ways in which a process may have written an id.
	Spellings(id string) []string
}

// Loss is a job that is still wanted, though all of its processes have ended.
type Loss struct {
	Job Job
	// Confirmed means that it has stayed so for the time allowed, and that no other node has it.
	Confirmed bool
}

// Tally is the GPU memory of one user on one device. Leftover and Idle are parts of Held.
type Tally struct {
	User                 string
	GPU                  int
	Held, Leftover, Idle int64
}
