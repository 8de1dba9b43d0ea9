package host

import (
	"path/filepath"
	"strconv"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/paths"
	"github.com/quench-run/quench/internal/records"
)

// openStore opens the state folder that the environment names. Under `sudo -E` that
// is a user's, who could lead root anywhere from it. Root then keeps its own
// records in its own home, and works in that folder only as its owner.
func (h *Host) openStore() {
	root := records.DefaultRoot(h.Getenv)
	if root == "" { // cron and systemd set no HOME.
		root = h.homeRoot(h.UID)
	} else if abs, err := paths.Abs(root); err == nil {
		root = abs
	}
	h.Store = records.New(h.Disk, h.UID, root, h.Place.Host)
	if user := h.Store.Controller(); user != 0 {
		h.Store = records.New(h.Disk, h.UID, h.homeRoot(h.UID), h.Place.Host)
		h.Borrowed = h.StoreOf(user, root)
	}
}

func (h *Host) homeRoot(uid int) string {
	user, _ := h.Accounts.Lookup(strconv.Itoa(uid)) // A number always resolves.
	return records.DefaultRoot(job.Environ("HOME=" + user.Home).Get)
}

// StoreOf returns a user's store at root, or in their home unless that is an
// absolute path. It is nil where the caller has no access.
func (h *Host) StoreOf(uid int, root string) *records.Store {
	switch {
	case uid == h.UID && (!filepath.IsAbs(root) || root == h.Store.Root()):
		return h.Store
	case uid == h.UID:
		return h.ownStoreAt(root)
	case h.UID != 0 || uid == job.NoUID:
		return nil
	case filepath.IsAbs(root):
		return h.homeStore(uid).At(root)
	}
	return h.homeStore(uid)
}

// HomeStore returns the store in the caller's home, which a service may have been told not to use.
func (h *Host) HomeStore() *records.Store { return h.StoreOf(h.UID, h.homeRoot(h.UID)) }

// ownStoreAt keeps each store, so that a hung one stays known as hung.
func (h *Host) ownStoreAt(root string) *records.Store {
	kept, _ := h.stores.LoadOrStore(root, records.New(h.Disk, h.UID, root, h.Place.Host))
	store, _ := kept.(*records.Store)
	if store.Controller() != 0 {
		return h.Store
	}
	return store
}

// homeStore is the source of all of one user's stores. They hang together, so
// that a user who names many dead folders costs root one thread.
func (h *Host) homeStore(uid int) *records.Store {
	kept, found := h.stores.Load(uid)
	if !found {
		user, _ := h.Accounts.Lookup(strconv.Itoa(uid)) // A number always resolves.
		root := records.DefaultRoot(job.Environ("HOME=" + user.Home).Get)
		kept, _ = h.stores.LoadOrStore(uid, records.For(user, h.Disk, root, h.Place.Host))
	}
	store, _ := kept.(*records.Store)
	return store
}

// As does some reading with the rights of a user, and within a deadline.
func (h *Host) As(uid int, read func() error) error {
	if store := h.StoreOf(uid, ""); store != nil {
		return store.Aside(read)
	}
	return h.Store.Aside(read)
}
