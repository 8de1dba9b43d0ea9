package fleet

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
)

// NodeCommand is the hidden subcommand that runs Serve.
const NodeCommand = "__node"

// A node's answer is lines of "MARK NODE KIND DATA". The mark sets them apart
// from whatever a login script prints. The node's name tells the answers apart
// when one srun carries many. Lines are short, since srun interleaves longer ones.
const (
	mark = "quench-node-1"

	kindAlive   = "alive"
	kindData    = "data"
	kindEnd     = "end"
	kindMissing = "missing" // DATA is the node's system and architecture

	chunkSize  = 600
	heartbeat  = time.Second
	maxRequest = 16 << 20
	maxAnswer  = 256 << 20
)

// findScript runs the first quench that a node has. It is a constant, and reads
// even the paths to try from stdin, so no shell ever parses the user's input. It
// is one line with no single quote or !, so that any login shell passes it on.
const findScript = `IFS= read -r a; IFS= read -r b; for q in "$a" "$b" quench; do ` +
	`p=$(command -v "$q") && [ -x "$p" ] && exec "$p" ` + NodeCommand + `; done; ` +
	`echo; echo ` + mark + ` "${SLURMD_NODENAME:--}" ` + kindMissing + ` $(uname -sm)`

// sendScript takes a hash, a request and the binary. It runs that from a
// private folder, in the first place that allows executing, and removes it.
const sendScript = `IFS= read -r h; IFS= read -r r; d=; trap "rm -rf \"\$d\"" EXIT; trap : HUP PIPE; ` +
	`for t in "$XDG_RUNTIME_DIR" "$TMPDIR" /tmp /dev/shm "$HOME"; do ` +
	`[ -d "$t" ] && d=$(mktemp -d "$t/quench.XXXXXX") && ` +
	`: >"$d/quench" && chmod 700 "$d/quench" && [ -x "$d/quench" ] && break; rm -rf "$d"; d=; done; ` +
	`[ -n "$d" ] && cat >"$d/quench" || { echo "nowhere to put a copy of quench" >&2; exit 1; }; ` +
	`case $(sha256sum <"$d/quench" || shasum -a 256 <"$d/quench") in "$h "*) ;; ` +
	`*) echo "the copy of quench arrived damaged" >&2; exit 1;; esac; ` +
	`printf "%s\n" "$r" | "$d/quench" ` + NodeCommand

// Serve answers one request on a node. The request is read whole before any
// work starts, and failed writes are ignored, so a stop outlives its connection.
// The first heartbeat waits a beat for the handler's call of begun, since the asking node may then end the job.
func Serve(in io.Reader, out io.Writer, handle func(request []byte, begun func()) []byte) error {
	request, err := bufio.NewReader(io.LimitReader(in, maxRequest)).ReadBytes('\n')
	if err != nil {
		return fmt.Errorf("read the request: %w", err)
	}
	node := os.Getenv("SLURMD_NODENAME")
	if node == "" {
		node = "-"
	}
	say := func(kind, data string) { fmt.Fprintf(out, "\n%s %s %s %s\n", mark, node, kind, data) }
	answer, ready := make(chan []byte, 1), make(chan struct{})
	begun := sync.OnceFunc(func() { close(ready) })
	go func() {
		answer <- handle(request, begun)
		begun()
	}()
	tick := time.NewTicker(heartbeat)
	defer tick.Stop()
	select {
	case <-ready:
	case <-tick.C:
	}
	for {
		say(kindAlive, "")
		select {
		case <-tick.C:
		case data := <-answer:
			for chunk := range slices.Chunk(data, chunkSize) {
				say(kindData, base64.StdEncoding.EncodeToString(chunk))
			}
			say(kindEnd, "")
			return nil
		}
	}
}

// transcript is what has been heard from one node.
type transcript struct {
	started, ended bool
	data           []byte
	missing        string
}

// listener is an io.Writer that sorts a connection's lines by node.
type listener struct {
	// only names the node when the connection goes to just one. If it is "", each line names its own node.
	only string
	// heard is called, in turn, for every line of the protocol.
	heard func(node string, t *transcript)

	mu      sync.Mutex
	partial []byte
	nodes   map[string]*transcript
}

func (l *listener) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.partial = append(l.partial, p...)
	for {
		line, rest, whole := bytes.Cut(l.partial, []byte{'\n'})
		if !whole {
			if len(l.partial) > 4*chunkSize {
				l.partial = nil // noise, as no line of ours is so long
			}
			return len(p), nil
		}
		l.partial = rest
		if words := strings.Fields(string(line)); len(words) >= 3 && words[0] == mark {
			l.take(words[1], words[2], strings.Join(words[3:], " "))
		}
	}
}

func (l *listener) take(node, kind, data string) {
	if l.only != "" {
		node = l.only
	}
	t := l.nodes[node]
	if t == nil || t.ended {
		return
	}
	switch kind {
	case kindAlive:
		t.started = true
	case kindData:
		if len(t.data) < maxAnswer {
			// A damaged chunk is noticed later, when the answer is parsed as JSON.
			t.data, _ = base64.StdEncoding.AppendDecode(t.data, []byte(data))
		}
	case kindEnd:
		t.ended = true
	case kindMissing:
		t.missing = data
	}
	l.heard(node, t)
}
