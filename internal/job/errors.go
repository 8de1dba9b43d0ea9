package job

import (
	"cmp"
	"errors"
	"fmt"
)

// UsageError is a request or a setting that cannot work as it stands. Trying again will not help.
type UsageError struct{ error }

// Usage marks err as a UsageError.
func Usage(err error) error { return UsageError{err} }

// IsUsage reports whether err is a UsageError, or wraps one.
func IsUsage(err error) bool {
	_, is := errors.AsType[UsageError](err)
	return is
}

// NotFoundError is a name that no job has.
type NotFoundError struct {
	Name string
	// Hint suggests what may have been meant.
	Hint string
}

func (e NotFoundError) Error() string {
	return fmt.Sprintf("no job named %q; %s", e.Name, cmp.Or(e.Hint, "see: quench ls -a"))
}

// IsNotFound reports whether err is a NotFoundError, or wraps one.
func IsNotFound(err error) bool {
	_, is := errors.AsType[NotFoundError](err)
	return is
}

// ErrNoSuchJob is how an authority answers for an id that it does not know.
var ErrNoSuchJob = errors.New("no such job")

// ErrDriverLives is how it answers a cancel that has left the job's own driver running.
var ErrDriverLives = errors.New("only its driver can end it")

// ErrAmbiguous is how it answers for an id that several jobs here have.
var ErrAmbiguous = errors.New("the id is ambiguous")
