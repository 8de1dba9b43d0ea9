package engines

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// pod is what quench uses of one.
type pod struct {
	Metadata struct {
		UID, Namespace, Name string
		// DeletionTimestamp is the end of the grace, and not its beginning.
		DeletionTimestamp time.Time
	}
	Spec struct {
		Containers, InitContainers, EphemeralContainers []struct{ Name, RestartPolicy string }
		RestartPolicy                                   string
	}
	Status struct{ ContainerStatuses, InitContainerStatuses, EphemeralContainerStatuses statuses }
}

// statuses are those of some of a pod's containers.
type statuses []struct{ Name, ContainerID string }

// ids leaves out the containers that are not known to have started.
func (s statuses) ids() (ids []string) {
	for _, status := range s {
		if _, id, _ := strings.Cut(status.ContainerID, "://"); id != "" {
			ids = append(ids, id)
		}
	}
	return ids
}

// final returns the containers of a pod that restarts none. Its sidecars are restarted all the same, until it is deleted.
func (p pod) final() []string {
	final := slices.Clone(p.Status.ContainerStatuses)
	for _, c := range p.Spec.InitContainers {
		for _, status := range p.Status.InitContainerStatuses {
			if status.Name == c.Name && (c.RestartPolicy != "Always" || !p.Metadata.DeletionTimestamp.IsZero()) {
				final = append(final, status)
			}
		}
	}
	return final.ids()
}

// podList is all pods of this node, unless it has an error.
type podList struct {
	pods []pod
	err  error
}

// listPods asks for no resourceVersion, so that the answer is not from a cache.
func (e *Engines) listPods(ctx context.Context) podList {
	a, err := e.kubernetes()
	if err != nil {
		return podList{err: err}
	}
	host, _ := os.Hostname() // It cannot fail.
	return listPods(ctx, a, cmp.Or(os.Getenv("NODE_NAME"), strings.ToLower(host)), e.machine.Boot())
}

func listPods(ctx context.Context, a api, nodeName, boot string) (list podList) {
	type node struct {
		Status struct{ NodeInfo struct{ BootID string } }
	}
	// A wrong name would give a list with no pods in it, and no error.
	n, err := ask[node](ctx, a, http.MethodGet, "/api/v1/nodes/"+url.PathEscape(nodeName), "")
	if errors.Is(err, errNotFound) || err == nil && n.Status.NodeInfo.BootID != boot {
		err = fmt.Errorf("the cluster has no node %q that is this machine; set NODE_NAME", nodeName)
	}
	type page struct {
		Kind     string
		Metadata struct{ Continue string }
		Items    []pod
	}
	query := url.Values{"fieldSelector": {"spec.nodeName=" + nodeName}}
	for more := true; more && err == nil; {
		var p page
		p, err = ask[page](ctx, a, http.MethodGet, "/api/v1/pods?"+query.Encode(), "")
		if err == nil && p.Kind != "PodList" {
			err = errors.New("the answer of Kubernetes is no list of pods")
		}
		list.pods = append(list.pods, p.Items...)
		query.Set("continue", p.Metadata.Continue)
		more = p.Metadata.Continue != ""
	}
	list.err = err
	return list
}

// state judges the pod with this UID. Only a whole list of the right node can show that it has ended.
func (l podList) state(uid string, now time.Time) job.ContainerState {
	s := job.ContainerState{ID: uid, Running: true}
	i := slices.IndexFunc(l.pods, func(p pod) bool { return p.Metadata.UID == uid })
	if i < 0 || l.err != nil {
		s.Name = loggedName(uid)
	}
	switch {
	case !strings.Contains(uid, "-"): // Its mirror has another UID, and can be absent while it runs.
		s.Err = fmt.Errorf("it is a static pod, so %w", job.ErrNotMine)
	case l.err != nil:
		s.Err = l.err
	case i < 0:
		s.Missing = true
		s.Answer = job.Answer{Verdict: job.Ended, Why: "Kubernetes no longer has it"}
	default:
		about := l.pods[i].Metadata
		s.Name = about.Namespace + "/" + about.Name
		spec := l.pods[i].Spec
		s.Parts = len(spec.Containers)
		for _, c := range spec.InitContainers {
			if c.RestartPolicy == "Always" { // It is a sidecar.
				s.Parts++
			}
		}
		s.Revives = spec.RestartPolicy != "Never" && about.DeletionTimestamp.IsZero()
		if !s.Revives {
			s.Final = l.pods[i].final()
		}
		s.Debuggers = l.pods[i].Status.EphemeralContainerStatuses.ids()
		s.Parts += len(spec.EphemeralContainers) - len(s.Debuggers) // Those cannot be told from the others yet.
		s.Answer = job.Answer{Verdict: job.Wanted, Why: "Kubernetes has it"}
		if end := about.DeletionTimestamp; !end.IsZero() && now.After(end) {
			s.Missing = true
			s.Answer = job.Answer{Verdict: job.Ended, Why: "it was deleted, and its grace has passed", EndedAt: end}
		} else if !end.IsZero() {
			s.Answer.Why = "it is being deleted, within its grace"
		}
	}
	if s.Err != nil {
		s.Answer = job.Answer{Verdict: job.Unknown, Why: s.Err.Error(), Failed: !errors.Is(s.Err, job.ErrNotMine)}
	}
	return s
}

// loggedName is a pod's name as the kubelet's folder of logs has it, or "". A pod reaches that through PID 1.
func loggedName(uid string) string {
	for _, root := range []string{"/", "/proc/1/root"} {
		dirs, _ := filepath.Glob(filepath.Join(root, "var/log/pods", "*_*_"+uid)) // A UID has no special character.
		if len(dirs) > 0 {
			return strings.Replace(strings.TrimSuffix(filepath.Base(dirs[0]), "_"+uid), "_", "/", 1)
		}
	}
	return ""
}

// deletePod deletes this very pod, and not a successor of its name.
func (e *Engines) deletePod(ctx context.Context, uid, name, seconds string) error {
	a, err := e.kubernetes()
	if err != nil {
		return err
	}
	if seconds == "0" { // Kubernetes would forget the pod without waiting for its end.
		seconds = "1"
	}
	namespace, name, _ := strings.Cut(name, "/")
	path := "/api/v1/namespaces/" + url.PathEscape(namespace) + "/pods/" + url.PathEscape(name)
	options := fmt.Sprintf(`{"gracePeriodSeconds": %s, "preconditions": {"uid": %q}}`, seconds, uid)
	if _, err = a.call(ctx, http.MethodDelete, path, options); errors.Is(err, errNotFound) {
		return nil
	}
	return err
}
