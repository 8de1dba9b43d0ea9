package child

import "syscall"

func (*Runner) forkExec(spec Spec, attr *syscall.ProcAttr) (pid int, inCgroup bool, err error) {
	pid, err = syscall.ForkExec(spec.Path, spec.Args, attr)
	return pid, false, err
}
