//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/sandbox"
)

// podOf is a pod whose one process sleeps for this many seconds, which is how the test finds it.
func podOf(name string, seconds int) string {
	return fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": %q}, "spec": {
		"nodeName": %q, "hostNetwork": true, "terminationGracePeriodSeconds": 1,
		"containers": [{"name": "main", "image": %q, "imagePullPolicy": "Never", "command": ["sleep", "%d"]}]}}`,
		name, sandbox.Host, sandbox.Image, seconds)
}

// fromTemplate makes a pod of the shipped DaemonSet, as its controller would, for a node with no pod network.
const fromTemplate = `import json, sys
spec = json.load(sys.stdin)["spec"]["template"]["spec"]
spec.update(nodeName="` + sandbox.Host + `", hostNetwork=True)
main = spec["containers"][0]
main.update(image="` + sandbox.Image + `", imagePullPolicy="Never")
main["args"] = ["--scheduler-interval=1s"]
main["env"] += [{"name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1"}, {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"}]
print(json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "quench"}, "spec": spec}))`

func TestKubernetes(t *testing.T) {
	need(t, "kubernetes/bin/kubelet")
	withEngines(t, func(b *box) {
		cluster, err := sandbox.Kubernetes(installed("kubernetes/bin"))
		b.must(err)
		// The kubelet starts a pod anew if its file is renamed, unless the first name was a hidden one.
		hidden := b.write(sandbox.StaticPods+"/.static.json", podOf("static", 2000))
		b.must(os.Rename(hidden, sandbox.StaticPods+"/static.json"))
		pods := map[string]int{}
		names := []string{"twin", "named", "by-pid", "forced", "graceful", "watched"}
		for i, name := range names {
			b.run("kubectl", "apply", "--filename", b.write(name+".json", podOf(name, 1001+i))).exits(0)
		}
		for i, name := range names {
			pods[name] = b.await(fmt.Sprint("sleep ", 1001+i))
		}
		pods["static"] = b.await("sleep 2000")
		living := func(names ...string) {
			b.Helper()
			for name, pid := range pods {
				want := name == "twin" || name == "static" || name == "watched" && len(names) > 0
				for _, other := range names {
					want = want || other == name
				}
				equal(b, name+" lives", alive(pid), want)
			}
		}
		b.quench("show", "pod:default/twin").exits(0).says("sleep 1001")
		b.quench("why", strconv.Itoa(pods["twin"])).says("pod:default/twin")
		b.quench("sweep", "--yes").exits(0)
		b.quench("cancel", "--json", "--grace", "1s", "pod:default/named").exits(0).receipt(job.Gone)
		b.quench("cancel", "--json", "--grace", "1s", "--pid", strconv.Itoa(pods["by-pid"])).exits(0).receipt(job.Gone)
		b.until("their deletion", func() bool { return b.sh("kubectl get pod named || kubectl get pod by-pid").code != 0 })
		living("forced", "graceful")

		// A sidecar does not take its pod along, and work that its pod will start again is not gone.
		sidecar := `"initContainers": [{"name": "side", "image": "` + sandbox.Image + `", "imagePullPolicy": "Never",
			"restartPolicy": "Always", "command": ["sleep", "3001"]}], "containers"`
		parts := strings.NewReplacer(`"containers"`, sidecar, `["sleep", "3000"]`, `["sh", "-c", "sleep 3000; sleep 9000"]`)
		b.run("kubectl", "apply", "--filename", b.write("parts.json", parts.Replace(podOf("parts", 3000)))).exits(0)
		work := b.await("sleep 3000")
		b.quench("cancel", "--now", "--pid", strconv.Itoa(b.await("sleep 3001"))).exits(1).says("other containers")
		equal(b, "the main container lives", alive(work), true)
		b.quench("cancel", "--now", "--pid", strconv.Itoa(work)).exits(1).says("quench cancel pod:default/parts")
		b.quench("cancel", "--now", "pod:default/parts").exits(0)
		b.until("its deletion", func() bool { return b.sh("kubectl get pod parts").code != 0 })

		// A debugger is stopped alone. Without the API, a pod that has ended with its work may come back.
		wrapped := strings.Replace(podOf("wrapped", 4000), `["sleep", "4000"]`, `["sh", "-c", "sleep 4000; true"]`, 1)
		b.run("kubectl", "apply", "--filename", b.write("wrapped.json", wrapped)).exits(0)
		work = b.await("sleep 4000")
		b.sh("kubectl debug wrapped --profile=general --image-pull-policy=Never --image " + sandbox.Image + " -- sleep 4001").exits(0)
		debugger := b.await("sleep 4001")
		b.until("the debugger's id", func() bool {
			return b.sh("kubectl get pod wrapped -o jsonpath='{.status.ephemeralContainerStatuses[0].containerID}'").out != ""
		})
		b.quench("cancel", "--now", "--pid", strconv.Itoa(debugger)).exits(0).omits("through its engine")
		equal(b, "the debugged container lives", alive(work), true)
		b.with("KUBECONFIG=/nowhere").quench("cancel", "--now", "--pid", strconv.Itoa(work)).exits(1).says("may be restarted")
		b.sh("kubectl delete pod wrapped").exits(0)

		b.run("kubectl", "apply", "--filename", os.Getenv(binVar)+"/packaging/kubernetes/quench.yaml").exits(0)
		b.must(sandbox.Namespace("kube-system"))
		b.write("template.py", fromTemplate)
		b.sh("kubectl -n kube-system get daemonset quench -o json | python3 template.py > quench.json").exits(0)

		// With the kubelet down, nothing acts on a deletion.
		b.must(syscall.Kill(cluster.Kubelet.PID, syscall.SIGKILL))
		b.sh("kubectl delete pod forced --force && kubectl delete pod graceful --grace-period=1000 --wait=false").exits(0)
		b.sh("kubectl delete pod static-" + sandbox.Host + " --force --ignore-not-found").exits(0)
		b.run("kubectl", "apply", "--filename", "forced.json").exits(0) // Its successor has another UID.
		b.sh(`echo '{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}}' | kubectl apply --filename -`).exits(0)
		for _, node := range []string{"other", "nowhere"} {
			b.with("NODE_NAME="+node).quench("sweep", "--yes").exits(1).says("NODE_NAME")
		}
		b.must(syscall.Kill(cluster.API.PID, syscall.SIGSTOP))
		b.quench("sweep", "--yes").exits(1).says("did not answer")
		b.must(syscall.Kill(cluster.API.PID, syscall.SIGCONT))
		living("forced", "graceful")
		b.quench("ls").says("pod:default/forced", "LEFTOVER").omits("twin")
		b.quench("sweep", "--json", "--yes", "--grace", "300ms").exits(0).receipt(job.Gone)
		living("graceful")
		b.sh("kubectl delete pod graceful --grace-period=1 --wait=false").exits(0)
		b.until("its grace to pass", func() bool {
			b.quench("sweep", "--yes", "--grace", "300ms").exits(0)
			return !alive(pods["graceful"])
		})
		living("watched")

		// The shipped manifest's account is enough for a watch in a pod.
		b.must(cluster.Kubelet.Start())
		b.run("kubectl", "-n", "kube-system", "apply", "--filename", "quench.json").exits(0)
		watch := b.await("quench watch --only pod --scheduler-interval=1s")
		b.must(syscall.Kill(cluster.Kubelet.PID, syscall.SIGKILL))
		b.sh("kubectl delete pod watched --force").exits(0)
		b.until("the watch to act", func() bool { return !alive(pods["watched"]) })
		living()
		b.must(syscall.Kill(watch, syscall.SIGKILL))
	})
}
