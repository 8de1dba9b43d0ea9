package host

import "os"

// keepFlowing is for hooks, which need Linux.
func keepFlowing(*os.File) (done func()) { return func() {} }
