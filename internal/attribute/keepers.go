package attribute

import "github.com/quench-run/quench/internal/job"

// RecogniseKeepers gives guards and their supervisors the tags that a finite
// hard limit has kept them from carrying.
func RecogniseKeepers(snapshot *job.Snapshot) {
	for pid, tag := range missingTags(snapshot) {
		snapshot.Get(pid).Tag = tag
	}
}

// missingTags returns those tags by PID.
func missingTags(snapshot *job.Snapshot) map[int]job.Tag {
	tags := map[int]job.Tag{}
	for _, p := range snapshot.Processes {
		if p.Tag.OfRun() || len(p.Args) != 2 || p.Args[1] != job.GuardCommand {
			continue
		}
		tag := job.RunID(p.Env.Get(job.HookVar)).Tag()
		tags[p.PID] = tag.As(job.RoleGuard)
		parent := snapshot.Parent(p)
		if parent == nil || len(parent.Args) == 0 || parent.Args[0] != p.Args[0] {
			continue
		}
		tags[parent.PID] = tag.As(job.RoleSupervisor)
		if parent.Marker().Tag() == tag {
			tags[parent.PID] = tag.As(job.RoleDetached)
		}
	}
	return tags
}
