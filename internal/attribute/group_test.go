package attribute

import (
	"testing"

	"github.com/quench-run/quench/internal/job"
)

func TestOnlyAGroupWithoutStrangersIsFilled(t *testing.T) {
	member, stranger := &job.Process{ID: job.ID{PID: 8}, PGID: 7}, &job.Process{ID: job.ID{PID: 9}, PGID: 7}
	m := job.Membership{Members: []job.Member{{Process: member}}}
	alone, unread := job.NewSnapshot([]*job.Process{member}), job.NewSnapshot([]*job.Process{member})
	unread.Unread = []int{9}
	if !FillsGroup(m, alone, 7) {
		t.Error("a group of members only is not filled")
	}
	if FillsGroup(m, job.NewSnapshot([]*job.Process{member, stranger}), 7) || FillsGroup(m, unread, 7) || FillsGroup(m, alone, 6) {
		t.Error("a group with a stranger, with an unread process or with no member is filled")
	}
}
