package job

import "slices"

const (
	// screenLevel is the idle level of a device that drives a screen. Idle desktops use up to 596 MiB.
	screenLevel = 640 << 20
	// clientCost is what each client may take beyond its own figure.
	clientCost = 16 << 20
)

// Balance is the account of one device's memory, which every judgement of a GPU reads:
//
//	used = Idle + Explained + Unexplained
type Balance struct {
	// Idle is what the device itself takes. It is nil where the account cannot be drawn up.
	Idle *int64
	// Explained is the memory of the clients that are alive here.
	Explained int64
	// Unexplained is the rest, with that of the ghosts. It is nil where it is unknown.
	Unexplained *int64
	// Dirty means that something other than a live process is known to be using the device.
	Dirty bool
}

// DrivesScreen raises the device's idle level to a desktop's.
func (d *Device) DrivesScreen() { d.IdleLevel = max(d.IdleLevel, screenLevel) }

// Level is the most that may be in use beyond the clients' figures without meaning anything.
func (d *Device) Level() int64 { return d.IdleLevel + int64(len(d.Clients))*clientCost }

// Slack is how far that amount may move between two readings, in which so many clients have come.
func (d *Device) Slack(newcomers int) int64 { return d.IdleLevel/2 + int64(newcomers)*clientCost }

// Unlisted is the memory in use beyond all clients' figures, ghosts' included. It is negative
// if they overlap, and nil if the device gives no total. With exact false, a client has no
// figure or the list has failed, so that this is only an upper bound.
func (d *Device) Unlisted() (rest *int64, exact bool) {
	if d.Used == nil {
		return nil, false
	}
	listed, exact := SumClients(d.Clients)
	return new(*d.Used - listed), exact && d.Listed
}

// SumClients adds up the figures that are known, and reports whether all are.
func SumClients(clients []Client) (sum int64, exact bool) {
	for _, c := range clients {
		sum += OrZero(c.Bytes)
	}
	return sum, !slices.ContainsFunc(clients, func(c Client) bool { return c.Bytes == nil })
}

// Balance draws up the account.
func (d *Device) Balance() (b Balance) {
	ghosts := d.Ghosts()
	listed, _ := SumClients(d.Clients)
	ofGhosts, ghostsMeasured := SumClients(ghosts)
	b.Explained = listed - ofGhosts
	unlisted, exact := d.Unlisted()
	rest := max(OrZero(unlisted), 0)
	// From inside a container, the programs of the desktop outside are ghosts that only draw.
	works := func(c Client) bool { return c.InUse() && (c.Compute || !c.Graphics) }
	onlyDraw := ghostsMeasured && !slices.ContainsFunc(ghosts, works)
	switch {
	case unlisted != nil && onlyDraw && rest+ofGhosts <= d.Level():
		b.Idle = new(rest + ofGhosts)
		b.Unexplained = new(int64)
	case exact && rest <= d.Level():
		b.Idle = &rest
		b.Unexplained = &ofGhosts
	case exact || unlisted != nil && len(ghosts) == len(d.Clients):
		b.Idle = new(int64)
		b.Unexplained = new(rest + ofGhosts)
	case len(ghosts) > 0 && ghostsMeasured:
		b.Unexplained = &ofGhosts
	}
	b.Dirty = OrZero(b.Unexplained) > 0 || len(ghosts) > 0 && !onlyDraw
	return b
}

// OrZero returns a figure, or 0 if it is unknown.
func OrZero[T any](known *T) (value T) {
	if known != nil {
		value = *known
	}
	return value
}
