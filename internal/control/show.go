package control

import (
	"errors"
	"time"
)

// showAgain is how soon one process takes the place of another that has stopped showing.
const showAgain = 20 * time.Millisecond

// Show makes Listens true of an address until stop is called. Several processes may show one address.
func Show(a Address) (stop func()) {
	server, err := Listen(a)
	over := make(chan struct{})
	go func() {
		for errors.Is(err, ErrNameTaken) {
			select {
			case <-over:
				return
			case <-time.After(showAgain):
				server, err = Listen(a)
			}
		}
		if err == nil {
			go hangUpOnAll(server.listener)
			<-over
			_ = server.listener.Close() // Nothing was written to it.
		}
	}()
	return func() { close(over) }
}
