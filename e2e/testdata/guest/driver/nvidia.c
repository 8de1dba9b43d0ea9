// SPDX-License-Identifier: GPL-2.0 OR MIT
// A stand-in GPU driver with switchable faults. Load it in a throwaway guest only.
//
// Its name gives its frames the tag [nvidia]. An ordinary user sees only the wait channel,
// so the functions that wait have names like the real driver's.
#include <linux/delay.h>
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include "faults.h"

#define MAJOR_NUMBER 195
#define CONTROL_MINOR 255
#define SLOW_SECONDS 8
#define VERSION "NVIDIA UNIX x86_64 Kernel Module  550.163.01  (stand-in)"

// A client is one open file, so forked children share it, and its memory goes at the last close.
struct client {
	struct list_head link;
	int minor, pid, mib, on_release;
	// A reset is allowed under a client that waits for one.
	bool resettable;
};

static LIST_HEAD(clients);
static DEFINE_MUTEX(lock);
static DECLARE_WAIT_QUEUE_HEAD(wake);
static int leaked[GPUS];
static struct platform_device *card;

static int set_and_wake(const char *value, const struct kernel_param *parameter)
{
	int err = param_set_bool(value, parameter);

	wake_up_all(&wake);
	return err;
}

static const struct kernel_param_ops switch_ops = { .set = set_and_wake, .get = param_get_bool };

// Queries sleep uninterruptibly, until this is switched off or a reset succeeds.
static bool query_hangs;
module_param_cb(query_hangs, &switch_ops, &query_hangs, 0644);
// A reset does not go on until this is switched off. It is abandoned if its caller is killed.
static bool reset_waits;
module_param_cb(reset_waits, &switch_ops, &reset_waits, 0644);
static bool reset_fails;
module_param_cb(reset_fails, &switch_ops, &reset_fails, 0644);
static bool shutdown_hangs;
module_param_cb(shutdown_hangs, &switch_ops, &shutdown_hangs, 0644);

// These count, for each GPU, the resets that were asked for and those that succeeded.
static int resets_begun[GPUS], resets[GPUS];
module_param_array(resets_begun, int, NULL, 0444);
module_param_array(resets, int, NULL, 0444);

static noinline void nv_fault(struct client *c, int fault)
{
	int seen = resets[c->minor];

	c->resettable = fault == UNTIL_RESET || fault == SPIN;
	switch (fault) {
	case SLOW:
		ssleep(SLOW_SECONDS);
		break;
	case UNTIL_RESET:
		wait_event(wake, READ_ONCE(resets[c->minor]) != seen);
		break;
	case FOR_GOOD:
		wait_event(wake, false);
		break;
	case SPIN:
		// It yields, or a guest with one CPU would stop.
		while (READ_ONCE(resets[c->minor]) == seen)
			cond_resched();
	}
	c->resettable = false;
}

static int nvidia_open(struct inode *inode, struct file *f)
{
	struct client *c;

	if (iminor(inode) >= GPUS && iminor(inode) != CONTROL_MINOR)
		return -ENODEV;
	c = kzalloc(sizeof(*c), GFP_KERNEL);
	if (!c)
		return -ENOMEM;
	c->minor = iminor(inode);
	f->private_data = c;
	mutex_lock(&lock);
	list_add_tail(&c->link, &clients);
	mutex_unlock(&lock);
	return 0;
}

static int nvidia_close(struct inode *inode, struct file *f)
{
	struct client *c = f->private_data;

	if (c->on_release)
		nv_fault(c, c->on_release);
	mutex_lock(&lock);
	list_del(&c->link);
	mutex_unlock(&lock);
	kfree(c);
	return 0;
}

static long nvidia_ioctl(struct file *f, unsigned int request, unsigned long arg)
{
	struct client *c = f->private_data;

	if (c->minor == CONTROL_MINOR)
		return -ENOTTY;
	switch (request) {
	case ALLOCATE:
		c->mib += arg;
		c->pid = task_tgid_nr(current);
		return 0;
	case FAULT_NOW:
		nv_fault(c, arg);
		return 0;
	case FAULT_ON_RELEASE:
		c->on_release = arg;
		return 0;
	}
	return -ENOTTY;
}

static const struct file_operations device_ops = {
	.owner = THIS_MODULE,
	.open = nvidia_open,
	.release = nvidia_close,
	.unlocked_ioctl = nvidia_ioctl,
};

// Each line is "GPU PID MIB". PID 0 stands for leaked memory.
static int nv_show_memory(struct seq_file *s, void *unused)
{
	struct client *c;

	mutex_lock(&lock);
	for (int gpu = 0; gpu < GPUS; gpu++)
		if (leaked[gpu])
			seq_printf(s, "%d 0 %d\n", gpu, leaked[gpu]);
	list_for_each_entry(c, &clients, link)
		if (c->mib)
			seq_printf(s, "%d %d %d\n", c->minor, c->pid, c->mib);
	mutex_unlock(&lock);
	return 0;
}

// nvidia-smi reads this one, which can hang. The tests read the other.
static int nv_query(struct seq_file *s, void *unused)
{
	wait_event(wake, !READ_ONCE(query_hangs));
	return nv_show_memory(s, unused);
}

// A reset is refused while the GPU has a client that has allocated, even if it was nothing.
static int nv_reset(int gpu)
{
	struct client *c;
	int err;

	resets_begun[gpu]++;
	err = wait_event_killable(wake, !READ_ONCE(reset_waits));
	if (err)
		return err;
	if (reset_fails)
		return -EIO;
	mutex_lock(&lock);
	list_for_each_entry(c, &clients, link)
		if (c->minor == gpu && c->pid && !c->resettable)
			err = -EBUSY;
	if (!err) {
		leaked[gpu] = 0;
		resets[gpu]++;
		query_hangs = false;
		wake_up_all(&wake);
	}
	mutex_unlock(&lock);
	return err;
}

// It takes "reset GPU", "leak GPU MIB" and "xid GPU CODE PID".
static ssize_t nv_control(struct file *f, const char __user *from, size_t size, loff_t *at)
{
	char line[64] = "", verb[8];
	unsigned int gpu, n = 0, pid = 0;

	if (size >= sizeof(line) || copy_from_user(line, from, size))
		return -EINVAL;
	if (sscanf(line, "%7s %u %u %u", verb, &gpu, &n, &pid) < 2 || gpu >= GPUS)
		return -EINVAL;
	if (!strcmp(verb, "reset"))
		return nv_reset(gpu) ?: size;
	if (!strcmp(verb, "leak"))
		leaked[gpu] = n;
	else if (!strcmp(verb, "xid"))
		pr_warn("NVRM: Xid (PCI:0000:%02x:00): %u, pid=%u, name=gpujob, stand-in fault\n", gpu + 1, n, pid);
	else
		return -EINVAL;
	return size;
}

static const struct proc_ops control_ops = { .proc_write = nv_control };

static int nv_show_information(struct seq_file *s, void *unused)
{
	long gpu = (long)s->private;

	seq_puts(s, "Model: \t\t NVIDIA A100-SXM4-40GB\n");
	seq_printf(s, "GPU UUID: \t GPU-11111111-2222-3333-4444-%012ld\n", gpu);
	seq_printf(s, "Bus Location: \t 0000:%02lx:00.0\n", gpu + 1);
	seq_printf(s, "Device Minor: \t %ld\n", gpu);
	return 0;
}

static int nv_show_version(struct seq_file *s, void *unused)
{
	seq_puts(s, "NVRM version: " VERSION "\n");
	return 0;
}

// The kernel calls this last of all, after systemd has killed and unmounted what it can.
static void nv_shutdown(struct platform_device *unused)
{
	if (shutdown_hangs) {
		pr_emerg("NVRM: shutdown hangs\n");
		wait_event(wake, false);
	}
}

static struct platform_driver driver = { .shutdown = nv_shutdown, .driver.name = "nvidia" };

static int __init nv_init(void)
{
	struct proc_dir_entry *top, *gpus;
	char bus[16];
	int err = register_chrdev(MAJOR_NUMBER, "nvidia", &device_ops) ?: platform_driver_register(&driver);

	if (err)
		return err;
	card = platform_device_register_simple("nvidia", -1, NULL, 0);
	top = proc_mkdir("driver/nvidia", NULL);
	gpus = proc_mkdir("gpus", top);
	proc_create_single("memory", 0444, top, nv_show_memory);
	proc_create_single("query", 0444, top, nv_query);
	proc_create_single("version", 0444, top, nv_show_version);
	proc_create("control", 0200, top, &control_ops);
	for (long gpu = 0; gpu < GPUS; gpu++) {
		snprintf(bus, sizeof(bus), "0000:%02lx:00.0", gpu + 1);
		proc_create_single_data("information", 0444, proc_mkdir(bus, gpus), nv_show_information, (void *)gpu);
	}
	pr_info("NVRM: loading " VERSION "\n");
	return 0;
}

static void __exit nv_exit(void)
{
	remove_proc_subtree("driver/nvidia", NULL);
	platform_device_unregister(card);
	platform_driver_unregister(&driver);
	unregister_chrdev(MAJOR_NUMBER, "nvidia");
}

module_init(nv_init);
module_exit(nv_exit);
MODULE_LICENSE("Dual MIT/GPL");
