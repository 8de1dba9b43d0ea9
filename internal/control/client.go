package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/quench-run/quench/internal/job"
)

// maxOthersAnswer is the most that root reads from another user's keeper.
const maxOthersAnswer = 16 << 20

// The ways in which a supervisor can fail to serve a request.
var (
	// ErrNobody means that no run of that name listens, or not the one meant.
	ErrNobody = errors.New("no supervisor is listening")
	// ErrSilent means that one holds the socket but is stopped or wedged.
	ErrSilent = errors.New("the supervisor does not answer")
	// ErrHungUp means that it went away; its guard may have taken over.
	ErrHungUp = errors.New("the supervisor went away")

	errImpostor = errors.New("the socket belongs to another user")
)

func dial(a Address) (*net.UnixConn, error) {
	conn, err := net.DialUnix("unix", nil, a.socket("run"))
	if err != nil {
		return nil, err
	}
	if uid, err := peerUID(conn); err != nil || uid != a.UID {
		_ = conn.Close()
		return nil, errImpostor
	}
	return conn, nil
}

// Listens reports whether a supervisor or a guard has this address.
func Listens(a Address) bool {
	conn, err := dial(a)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

// Call is a request that a supervisor has been sent.
type Call struct {
	conn    *net.UnixConn
	decoder *json.Decoder
	request Request
}

// Send sends a request. The caller closes the Call.
func Send(a Address, request Request) (*Call, error) {
	conn, err := dial(a)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNobody, err)
	}
	c := &Call{conn: conn, decoder: json.NewDecoder(conn), request: request}
	if a.UID != os.Geteuid() {
		c.decoder = json.NewDecoder(io.LimitReader(conn, maxOthersAnswer))
	}
	if err := json.NewEncoder(conn).Encode(request); err != nil {
		c.Close()
		return nil, fmt.Errorf("%w: %w", ErrHungUp, err)
	}
	return c, nil
}

// Supervisor is the PID that opened the socket, which may have died since.
func (c *Call) Supervisor() int { return PeerPID(c.conn) }

// Close ends the call. A stop that it began goes on.
func (c *Call) Close() { _ = c.conn.Close() }

func (c *Call) next() (e event, err error) {
	err = c.conn.SetReadDeadline(time.Now().Add(patience))
	if err == nil {
		err = c.decoder.Decode(&e)
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return e, ErrSilent
	case err != nil:
		return e, fmt.Errorf("%w: %w", ErrHungUp, err)
	}
	return e, nil
}

// Run waits for the supervisor to accept the request, and returns its record.
func (c *Call) Run() (job.Run, error) {
	e, err := c.next()
	if err != nil {
		return job.Run{}, err
	}
	if e.Run == nil || !e.Run.ID.Valid() || !c.request.Concerns(e.Run.ID) {
		return job.Run{}, ErrNobody
	}
	return *e.Run, nil
}

// Receipt follows a cancel to its end, or until ctx ends.
func (c *Call) Receipt(ctx context.Context, steering job.Steering) (job.Receipt, error) {
	for warnings := 0; ctx.Err() == nil; {
		e, err := c.next()
		if err != nil {
			return job.Receipt{}, err
		}
		for _, p := range e.Progress {
			if p.Warning != "" {
				warnings++
			}
			if warnings <= maxWarnings {
				steering.Report(p)
			}
		}
		if e.Receipt != nil {
			return *e.Receipt, nil
		}
	}
	return job.Receipt{}, ErrSilent
}
