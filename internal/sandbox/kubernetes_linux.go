package sandbox

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	kubeDir = "/run/kubernetes"
	// StaticPods is the folder of the kubelet's own manifests.
	StaticPods = kubeDir + "/static"
	// nodeAddress is one that is reserved for examples. A node's may not be a loopback address.
	nodeAddress = "203.0.113.7"
)

// KubernetesNode is one node of Kubernetes with no scheduler, controller or pod network.
// So a pod must name the node, and use its network.
type KubernetesNode struct{ API, Kubelet *Daemon }

// Kubernetes starts a cluster from the programs in bin, and sets KUBECONFIG and PATH for kubectl.
func Kubernetes(bin string) (*KubernetesNode, error) {
	at := func(name string) string { return filepath.Join(kubeDir, name) }
	err := errors.Join(
		os.MkdirAll(StaticPods, 0o755), os.Setenv("PATH", os.Getenv("PATH")+":"+bin),
		os.Setenv("KUBECONFIG", at("admin.yaml")), feignKernel(), writeCredentials(), writeKubeSettings(),
	)
	if err != nil {
		return nil, err
	}
	daemon := func(command, ready string) *Daemon {
		return &Daemon{
			command: strings.Fields(strings.ReplaceAll(command, "@", kubeDir+"/")),
			ready:   strings.Fields(ready),
		}
	}
	etcd := daemon("etcd --data-dir=/var/lib/etcd --listen-peer-urls=http://127.0.0.1:2380 "+
		"--listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379", "true")
	containerd := daemon("containerd --config=@containerd.toml", "ctr version")
	c := &KubernetesNode{
		API: daemon("kube-apiserver --bind-address=127.0.0.1 --advertise-address="+nodeAddress+
			" --etcd-servers=http://127.0.0.1:2379 --tls-cert-file=@tls.crt --tls-private-key-file=@tls.key"+
			" --token-auth-file=@tokens --authorization-mode=Node,RBAC --allow-privileged"+
			" --service-cluster-ip-range=192.0.2.0/24 --service-account-issuer=https://"+Host+
			" --service-account-key-file=@tls.key --service-account-signing-key-file=@tls.key",
			"kubectl get --raw /readyz"),
		Kubelet: daemon("kubelet --config=@kubelet.yaml --kubeconfig=@node.yaml --node-ip="+nodeAddress,
			"kubectl get node "+Host),
	}
	for _, step := range []func() error{
		etcd.Start, containerd.Start, c.API.Start, importIntoContainerd,
		func() error { return Namespace("default") }, c.Kubelet.Start,
	} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// Namespace does for a namespace what the controllers would.
func Namespace(name string) error {
	return errors.Join(
		eventually("kubectl", "-n", name, "create", "serviceaccount", "default"),
		run(
			"/",
			"kubectl",
			"-n",
			name,
			"create",
			"configmap",
			"kube-root-ca.crt",
			"--from-file=ca.crt="+kubeDir+"/tls.crt",
		),
	)
}

// feignKernel shows the kubelet the sysctls that it would otherwise set for the whole machine, and a silent kernel log.
func feignKernel() error {
	err := errors.Join(unix.Mkfifo("/dev/kmsg", 0o600), run("/", "ip", "address", "add", nodeAddress, "dev", "lo"))
	// It stays open, so that a reader does not wait.
	_, openErr := unix.Open("/dev/kmsg", unix.O_RDWR|unix.O_CLOEXEC, 0)
	for name, value := range map[string]string{
		"kernel/panic": "10", "kernel/panic_on_oops": "1", "vm/overcommit_memory": "1", "vm/panic_on_oom": "0",
		"kernel/keys/root_maxbytes": "25000000", "kernel/keys/root_maxkeys": "1000000",
	} {
		file := filepath.Join(kubeDir, filepath.Base(name))
		err = errors.Join(err, appendLine(file, value), unix.Mount(file, "/proc/sys/"+name, "", unix.MS_BIND, ""))
	}
	return errors.Join(err, openErr)
}

func writeCredentials() error {
	const config = `apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: tls.crt}}]
users: [{name: test, user: {token: %s}}]`
	err := run(kubeDir, "openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN="+Host,
		"-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "tls.key", "-out", "tls.crt")
	for file, identity := range map[string]string{
		"admin.yaml": "admin,admin,system:masters", "node.yaml": "system:node:" + Host + ",node,system:nodes",
	} {
		token := rand.Text()
		err = errors.Join(err,
			appendLine(kubeDir+"/tokens", token+","+identity), appendLine(kubeDir+"/"+file, fmt.Sprintf(config, token)))
	}
	return err
}

func writeKubeSettings() error {
	const containerd = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
disable_apparmor = true
restrict_oom_score_adj = true
sandbox_image = "` + Image + `:latest"
containerd.snapshotter = "native"`
	const kubelet = `kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
staticPodPath: ` + StaticPods + `
fileCheckFrequency: 1s
# It listens on loopback only.
address: 127.0.0.1
readOnlyPort: 0
healthzPort: 0
# It changes nothing about the machine, and takes that as it is.
protectKernelDefaults: true
makeIPTablesUtilChains: false
oomScoreAdj: 0
maxOpenFiles: 1024
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}`
	return errors.Join(appendLine(kubeDir+"/containerd.toml", containerd), appendLine(kubeDir+"/kubelet.yaml", kubelet))
}

// importIntoContainerd writes the image as `docker save` would. By default it
// sleeps, so it serves as a pod's pause too.
func importIntoContainerd() error {
	layer, err := os.ReadFile(rootfsTar)
	if err != nil {
		return err
	}
	const config = `{"os": "linux", "architecture": %q, "rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]},
		"config": {"Cmd": ["sleep", "1000000"], "Env": ["PATH=/bin"]}}`
	const manifest = `[{"RepoTags": ["` + Image + `:latest"], "Config": "image.json", "Layers": ["rootfs.tar"]}]`
	return errors.Join(
		appendLine("/run/image.json", fmt.Sprintf(config, runtime.GOARCH, sha256.Sum256(layer))),
		appendLine("/run/manifest.json", manifest),
		run("/run", "tar", "-cf", "image.tar", "manifest.json", "image.json", "rootfs.tar"),
		run("/run", "ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=native", "image.tar"),
	)
}
