package judge

import (
	"testing"
	"time"

	"github.com/quench-run/quench/internal/job"
)

func TestWhichJobIsAUsersLastOnANode(t *testing.T) {
	running, ended := []job.Stint{{ID: "2"}}, []job.Stint{{ID: "2", To: time.Unix(1, 0)}}
	for name, c := range map[string]struct {
		other Presence
		told  []job.Stint
		want  bool
	}{
		"its own step":                          {Presence{ID: "1.0", HasMembers: true}, nil, true},
		"a job whose id begins alike":           {Presence{ID: "10", HasMembers: true}, nil, false},
		"only the daemon of another job":        {Presence{ID: "2"}, nil, true},
		"an allocation without a process":       {Presence{ID: "1"}, running, false},
		"the leftovers of a job that has ended": {Presence{ID: "2", HasMembers: true}, ended, true},
		"a cancelled job that is still saving":  {Presence{ID: "2", HasMembers: true, Launched: true}, ended, false},
	} {
		if got := IsLastJob("1", []Presence{{ID: "1"}, c.other}, c.told); got != c.want {
			t.Errorf("beside %s: got %v", name, got)
		}
	}
	if IsLastJob("1", []Presence{{ID: "2"}}, ended) {
		t.Error("another user's job is this user's last")
	}
}
