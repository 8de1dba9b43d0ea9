package records

import (
	"errors"

	"github.com/quench-run/quench/internal/job"
)

func become(*job.Account) error { return errors.ErrUnsupported }
