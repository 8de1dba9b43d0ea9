package diagnose

import (
	"slices"
	"strings"

	"github.com/quench-run/quench/internal/job"
)

// Culprit says which part of the kernel these frames are in, or "".
//
// File systems come first: a driver that pins a page of a hung mount has its
// own frames on the stack too, and is not to blame.
func Culprit(frames []string) job.Culprit {
	for _, c := range []struct {
		culprit           job.Culprit
		prefixes, modules []string
	}{
		{
			culprit:  job.CulpritFUSE,
			prefixes: []string{"fuse_", "request_wait_answer"},
			modules:  []string{"[fuse"},
		},
		{
			culprit:  job.CulpritNFS,
			prefixes: []string{"nfs", "rpc_wait", "rpc_execute", "rpc_run_task", "rpc_call"},
			modules:  []string{"[nfs", "[sunrpc"},
		},
		{
			culprit:  job.CulpritLustre,
			prefixes: []string{"ptlrpc_", "ldlm_", "ll_", "osc_", "mdc_", "cl_sync", "lnet_"},
			modules:  []string{"[lustre", "[ptlrpc", "[obdclass", "[osc", "[mdc", "[lov"},
		},
		{
			culprit: job.CulpritDisk,
			prefixes: []string{
				"io_schedule", "blk_", "bio_", "submit_bio", "jbd2_", "ext4_", "xfs_", "btrfs_", "nvme_", "scsi_",
				"folio_wait", "wait_on_page", "balance_dirty", "percpu_rwsem_wait",
			},
		},
		{
			culprit: job.CulpritGPU,
			prefixes: []string{
				"nvidia", "nv_", "_nv", "uvm_", "os_acquire", "os_wait", "rm_",
				"amdgpu", "kfd_", "dma_fence", "drm_", "i915_", "xe_",
			},
			modules: []string{"[nvidia", "[amdgpu", "[i915", "[xe]", "[habanalabs", "[neuron"},
		},
	} {
		for _, frame := range frames {
			name := strings.TrimPrefix(frame, "__")
			hasPrefix := func(prefix string) bool {
				return strings.HasPrefix(name, prefix) && !strings.HasPrefix(name, "ll_rw_block")
			}
			inModule := func(module string) bool { return strings.Contains(frame, module) }
			if slices.ContainsFunc(c.prefixes, hasPrefix) || slices.ContainsFunc(c.modules, inModule) {
				return c.culprit
			}
		}
	}
	return ""
}

// place names a culprit in a sentence.
func place(c job.Culprit) string {
	return map[job.Culprit]string{
		job.CulpritGPU:    "the GPU driver",
		job.CulpritNFS:    "NFS",
		job.CulpritLustre: "Lustre",
		job.CulpritFUSE:   "a FUSE file system",
		job.CulpritDisk:   "disk I/O",
		"":                "the kernel",
	}[c]
}

// remedy is what frees a thread that is stuck there.
func remedy(c job.Culprit) []string {
	switch c {
	case job.CulpritGPU:
		return []string{
			"quench doctor   # Xids, and GPUs that need a reset",
			"sudo quench recover --gpu N   # prints a plan; `quench gpu` gives N",
		}
	case job.CulpritNFS:
		return []string{"findmnt -t nfs,nfs4   # bring that server back, or: sudo umount -f MOUNT"}
	case job.CulpritLustre:
		return []string{"lfs check servers   # and tell the file system's admins"}
	case job.CulpritFUSE:
		return []string{"grep fuse /proc/mounts   # restart or kill that file system's server, " +
			"or: echo 1 > /sys/fs/fuse/connections/N/abort"}
	case job.CulpritDisk:
		return []string{"sudo dmesg | tail   # look for I/O errors; a slow disk or a network mount needs only time"}
	}
	return []string{"sudo dmesg | tail   # a hung task is reported after two minutes"}
}
