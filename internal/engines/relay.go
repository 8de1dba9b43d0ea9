package engines

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quench-run/quench/internal/control"
	"github.com/quench-run/quench/internal/job"
)

const (
	// startLimit is how long Docker gets for a start, and settleLimit how long a stop waits for one in flight.
	startLimit, settleLimit = 10 * time.Minute, 10 * time.Second
	// tidyEvery is after how many starts the containers that have ended are forgotten.
	tidyEvery = 32
)

// Witness is the run that a relay works for.
type Witness interface {
	// Has reports whether a process is the run's. A shared daemon passes the relay's address on to strangers.
	Has(pid int) (bool, error)
	// Note changes what the run's record says, and returns when that would outlive the supervisor.
	Note(change func(*job.Run))
	Current() job.Run
	// Now is the present in ticks.
	Now() uint64
}

// Relay passes a job's requests on to Docker, and so sees which containers the job starts.
type Relay struct {
	// Path is its socket.
	Path    string
	docker  docker
	socket  string
	witness Witness
	proxy   *httputil.ReverseProxy
	server  *http.Server

	mu       sync.Mutex
	refusing bool
	starts   int
	// inFlight has a channel for each start or exec that is not yet on record. It is no
	// WaitGroup, since an exec may begin while Refuse waits.
	inFlight []chan struct{}
}

type peerKey struct{}

// Relay listens in a folder that only the account can enter, since Docker's socket is worth root. With no
// account that is the caller. It returns nil if that user has no Docker on this machine.
func (e *Engines) Relay(w Witness, account *job.Account) (*Relay, error) {
	socket := e.Socket()
	if socket == "" || account != nil && !e.opensTo(account.UID, socket) {
		return nil, nil
	}
	// TMPDIR may be too long a path for a socket, or be cleared by the job.
	dir, err := os.MkdirTemp("/tmp", relayPrefix)
	if err != nil {
		return nil, err
	}
	r := &Relay{Path: filepath.Join(dir, relayName), socket: socket, docker: e.docker(job.Container{}), witness: w}
	listener, err := net.Listen("unix", r.Path)
	if err == nil && account != nil {
		err = lendSocket(r.Path, account)
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	quiet := log.New(io.Discard, "", 0)
	r.proxy = &httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme = "http"
			p.Out.URL.Host = "docker"
			p.Out.URL.RawQuery = p.In.URL.RawQuery
		},
		Transport: r.docker.transport, FlushInterval: -1, ErrorLog: quiet,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { refuse(w, err) },
	}
	withPeer := func(ctx context.Context, conn net.Conn) context.Context {
		unixConn, _ := conn.(*net.UnixConn)
		return context.WithValue(ctx, peerKey{}, control.PeerPID(unixConn))
	}
	r.server = &http.Server{Handler: r, ErrorLog: quiet, ConnContext: withPeer}
	go func() { _ = r.server.Serve(listener) }() // It ends with the supervisor.
	return r, nil
}

// lendSocket opens a socket to one account. Its folder stays the caller's, so that nobody else can swap it.
func lendSocket(path string, account *job.Account) error {
	if err := errors.Join(os.Chmod(path, 0o600), os.Chown(path, account.UID, account.GID)); err != nil {
		return err
	}
	return os.Chmod(filepath.Dir(path), 0o711)
}

const relayPrefix, relayName = "quench-docker-", "docker.sock"

func (e *Engines) opensTo(uid int, socket string) bool {
	conn, err := e.docker(job.Container{Socket: socket, For: uid}).transport.DialContext(context.Background(), "", "")
	return err == nil && conn.Close() == nil
}

// Env returns the variables that send a job through the relay.
func (r *Relay) Env() []string {
	address := "unix://" + r.Path
	return []string{"DOCKER_HOST=" + address, job.RelayVar + "=" + address, job.RealDockerVar + "=unix://" + r.socket}
}

// Socket is Docker's own.
func (r *Relay) Socket() string { return r.socket }

// Retire removes the socket of a run's relay. With link, one to Docker's own takes its
// place, for the sake of a daemon that has outlived the run with the relay's address.
func Retire(relay job.Relay, link bool) {
	dir := filepath.Dir(relay.Path)
	if filepath.Base(relay.Path) != relayName || !strings.HasPrefix(dir, "/tmp/"+relayPrefix) {
		return
	}
	// Whatever is left by a failure here is an empty folder or a dead socket.
	_ = os.Remove(relay.Path)
	if link {
		_ = os.Symlink(relay.Socket, relay.Path)
	} else {
		_ = os.Remove(dir)
	}
}

// Refuse turns the job's further starts away, and waits for those in flight. Docker
// finishes a start even if its client has left.
func (r *Relay) Refuse() {
	r.mu.Lock()
	r.refusing = true
	inFlight := slices.Clone(r.inFlight)
	r.mu.Unlock()
	limit := time.After(settleLimit)
	for _, settled := range inFlight {
		select {
		case <-settled:
		case <-limit: // Such a start is on record as unanswered.
			return
		}
	}
}

// track counts a request as in flight until settle is called. The caller holds mu.
func (r *Relay) track() (settle func()) {
	settled := make(chan struct{})
	r.inFlight = append(r.inFlight, settled)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.inFlight = slices.DeleteFunc(r.inFlight, func(c chan struct{}) bool { return c == settled })
		close(settled)
	}
}

// Allow undoes Refuse, for the run's next attempt.
func (r *Relay) Allow() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.refusing = false
}

func refuse(w http.ResponseWriter, err error) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusBadGateway)
	// The client may have left.
	_ = json.NewEncoder(w).Encode(map[string]string{"message": "quench: " + err.Error()})
}

// ServeHTTP implements http.Handler.
func (r *Relay) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	parts := strings.Split(request.URL.Path, "/")
	parts = append(make([]string, 3), parts...)[len(parts):]
	name := parts[1]
	handle := map[string]func(http.ResponseWriter, *http.Request, string) error{
		"containers/start": r.start, "containers/restart": r.start, "containers/exec": r.markExec, "exec/start": r.exec,
	}[parts[0]+"/"+parts[2]]
	if handle == nil || request.Method != http.MethodPost {
		r.proxy.ServeHTTP(w, request)
		return
	}
	peer, _ := request.Context().Value(peerKey{}).(int)
	member, err := r.witness.Has(peer)
	if member {
		err = handle(w, request, name)
	} else if err == nil {
		r.proxy.ServeHTTP(w, request)
	}
	if err != nil {
		refuse(w, err)
	}
}

func (r *Relay) container(id string) job.Container {
	return job.Container{Engine: job.Docker, ID: id, Socket: r.socket}
}

func (r *Relay) owns(id string) bool {
	return slices.ContainsFunc(r.witness.Current().Containers, func(c job.Started) bool { return c.ID == id })
}

// record replaces what the run has of a container. With no start given, it forgets it.
func (r *Relay) record(id string, start ...job.Started) {
	r.witness.Note(func(run *job.Run) {
		others := slices.DeleteFunc(slices.Clone(run.Containers), func(c job.Started) bool { return c.ID == id })
		run.Containers = slices.Concat(others, start)
	})
}

// begin counts a start as in flight, unless starts are refused.
func (r *Relay) begin() (number int, settle func(), err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.refusing {
		return 0, nil, errors.New("this run is being stopped, so it can start no container")
	}
	r.starts++
	return r.starts, r.track(), nil
}

// start makes a container the run's if this request is what starts it. That is recorded before Docker hears of it.
func (r *Relay) start(w http.ResponseWriter, request *http.Request, name string) error {
	number, settle, err := r.begin()
	if err != nil {
		return err
	}
	defer settle()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(request.Context()), startLimit)
	defer cancel()
	before := r.docker.inspect(ctx, name)
	if before.Err != nil {
		return before.Err
	}
	restarts := strings.HasSuffix(request.URL.Path, "/restart") && r.owns(before.ID)
	if before.Missing || before.Running && !restarts {
		r.proxy.ServeHTTP(w, request)
		return nil
	}
	started := job.Started{Container: r.container(before.ID)}
	r.record(before.ID, started)
	proxy := *r.proxy
	proxy.ModifyResponse = func(response *http.Response) error {
		switch {
		case response.StatusCode == http.StatusNoContent:
			started.At = r.docker.inspect(ctx, before.ID).StartedAt
		case restarts:
			started.At = before.StartedAt
		default: // It has failed, or someone else was first.
			r.record(before.ID)
			return nil
		}
		r.record(before.ID, started)
		return nil
	}
	proxy.ServeHTTP(w, request.WithContext(ctx))
	if number%tidyEvery == 0 {
		go r.forgetRemoved()
	}
	return nil
}

func (r *Relay) forgetRemoved() {
	ctx, cancel := context.WithTimeout(context.Background(), askLimit)
	defer cancel()
	for _, c := range r.witness.Current().Containers {
		if r.docker.inspect(ctx, c.ID).Missing {
			r.record(c.ID)
		}
	}
}
