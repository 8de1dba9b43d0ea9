package ray

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

const (
	// Root reads less from a dashboard that a user has pointed it to.
	maxResponse, maxOthersResponse = 256 << 20, 32 << 20
	// maxRows is the most that the state API returns; it has no paging.
	maxRows = "10000"
)

// dashboard is a cluster's HTTP API.
type dashboard struct {
	base string
	// secret is where its token is, should it ask for one.
	secret secret
	// user is whose raylet has named it, or 0 if the caller has.
	user int
}

// rayJob is a row of /api/jobs/.
type rayJob struct {
	ID         string `json:"job_id"`
	Submission string `json:"submission_id"`
	Status     string `json:"status"`
	Started    int64  `json:"start_time"`
	Ended      int64  `json:"end_time"`
	Driver     struct {
		Node string `json:"node_ip_address"`
		PID  string `json:"pid"`
	} `json:"driver_info"`
}

type actor struct {
	Job      string `json:"job_id"`
	PID      int    `json:"pid"`
	State    string `json:"state"`
	Detached *bool  `json:"is_detached"`
}

type node struct {
	Address string `json:"node_ip"`
	State   string `json:"state"`
}

func (d dashboard) send(ctx context.Context, method, path, token string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, d.base+path, nil)
	if err != nil {
		return nil, fmt.Errorf("the Ray dashboard's address: %w", err)
	}
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	// The dashboard is inside the cluster, so the client uses no proxy and follows no redirect out of it.
	client := http.Client{
		Transport:     &http.Transport{DisableKeepAlives: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, fmt.Errorf("the Ray dashboard: %w", err)
	}
	return response, nil
}

// sendAuthorised sends a token from a file only when it is asked for one. The file
// outlives its cluster, and newer dashboards refuse a token that they do not need.
func (d dashboard) sendAuthorised(ctx context.Context, method, path string) (*http.Response, error) {
	response, err := d.send(ctx, method, path, d.secret.token)
	if err != nil || response.StatusCode != http.StatusUnauthorized || d.secret.token != "" {
		return response, err
	}
	_ = response.Body.Close()
	token, err := d.secret.read()
	if err != nil {
		return nil, fmt.Errorf("the Ray dashboard answered %s, and there is no token for it: %w", response.Status, err)
	}
	return d.send(ctx, method, path, token)
}

func call[T any](ctx context.Context, d dashboard, method, path string) (value T, err error) {
	response, err := d.sendAuthorised(ctx, method, path)
	if err != nil {
		return value, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return value, fmt.Errorf("the Ray dashboard answered %s to %s", response.Status, path)
	}
	limit := int64(maxResponse)
	if d.user != 0 && os.Geteuid() == 0 {
		limit = maxOthersResponse
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, limit)).Decode(&value); err != nil {
		return value, fmt.Errorf("the Ray dashboard's answer to %s is damaged: %w", path, err)
	}
	return value, nil
}

// stateList is how /api/v0 wraps its rows.
type stateList[T any] struct {
	OK   bool   `json:"result"`
	Said string `json:"msg"`
	Data struct {
		Result struct {
			Total     int    `json:"total"`
			Available int    `json:"num_after_truncation"`
			Matching  int    `json:"num_filtered"`
			Rows      []T    `json:"result"`
			Warning   string `json:"partial_failure_warning"`
		} `json:"result"`
	} `json:"data"`
}

// rows returns the rows only if they are all that match.
func (l stateList[T]) rows() ([]T, error) {
	switch r := l.Data.Result; {
	case !l.OK:
		return nil, fmt.Errorf("the Ray dashboard refused: %.200s", l.Said)
	case r.Warning != "":
		return nil, fmt.Errorf("the Ray dashboard's answer is partial: %.200s", r.Warning)
	case r.Available < r.Total || len(r.Rows) < r.Matching:
		return nil, fmt.Errorf("the Ray dashboard's answer is cut short, at %d rows", len(r.Rows))
	default:
		return r.Rows, nil
	}
}

func list[T any](ctx context.Context, d dashboard, what, query string) ([]T, error) {
	l, err := call[stateList[T]](ctx, d, http.MethodGet, "/api/v0/"+what+"?limit="+maxRows+query)
	if err != nil {
		return nil, err
	}
	return l.rows()
}

func (d dashboard) jobs(ctx context.Context) ([]rayJob, error) {
	return call[[]rayJob](ctx, d, http.MethodGet, "/api/jobs/")
}

// liveActors asks for one state at a time, because Ray applies only an = filter before its limit
// on rows, which the dead actors would fill. An actor may be listed more than once.
func (d dashboard) liveActors(ctx context.Context) (all []actor, err error) {
	// These are in the order of an actor's life, so that one which moves on meanwhile is still seen.
	for _, state := range []string{"DEPENDENCIES_UNREADY", "PENDING_CREATION", "ALIVE", "RESTARTING", "ALIVE"} {
		query := "&detail=1&filter_keys=state&filter_predicates=%3D&filter_values=" + state
		some, err := list[actor](ctx, d, "actors", query)
		if err != nil {
			return nil, err
		}
		all = append(all, some...)
	}
	return all, nil
}

// session is the name of the cluster's session, or "" if it does not say.
func (d dashboard) session(ctx context.Context) string {
	version, _ := call[struct {
		Session string `json:"session_name"`
	}](ctx, d, http.MethodGet, "/api/version")
	return version.Session
}

// given returns the dashboard that the user named. Only that one gets the caller's token.
func (r *Ray) given() dashboard {
	base := strings.TrimSuffix(r.address, "/")
	if !strings.Contains(base, "://") {
		base = "http://" + base
	}
	return dashboard{base: base, secret: secretIn(os.Getenv)}
}

// dashboardOf finds the dashboard in a raylet's command line.
func (r *Ray) dashboardOf(raylet *job.Process) (dashboard, error) {
	flag := func(name string) string { return flagOf(raylet, name) }
	host, port, err := net.SplitHostPort(flag("--webui"))
	// With these characters, a user could choose what root requests.
	if err != nil || strings.ContainsAny(flag("--webui")+flag("--gcs-address"), "/?#@") {
		return dashboard{}, errors.New("its raylet names no dashboard; start Ray with one, or give --ray URL")
	}
	// The head gives its own view of the address, which other nodes cannot use.
	localOnly := host == "127.0.0.1" || host == "0.0.0.0" || host == "localhost"
	head, _, err := net.SplitHostPort(flag("--gcs-address"))
	if err == nil && head != flag("--node_ip_address") && localOnly {
		host = head
	}
	base := "http://" + net.JoinHostPort(host, port)
	return dashboard{base: base, user: raylet.UID, secret: r.secretOf(raylet)}, nil
}

func flagOf(raylet *job.Process, name string) string {
	_, rest, _ := strings.Cut(raylet.Command(), " "+name+"=")
	value, _, _ := strings.Cut(rest, " ")
	return value
}
