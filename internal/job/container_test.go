package job

import (
	"strings"
	"testing"
)

func TestContainerIn(t *testing.T) {
	id, uid, hash := strings.Repeat("ab", 32), "0b1f6c1e-52c3-4c56-9a55-0d0f2f6b7c11", strings.Repeat("c", 32)
	expand := strings.NewReplacer("ID", id, "U-U", uid, "U_U", strings.ReplaceAll(uid, "-", "_"), "HASH", hash).Replace
	for path, want := range map[string]string{
		"/docker/ID":                      "docker ID",
		"/docker/ID/inner":                "docker ID",
		"/system.slice/docker-ID.scope":   "docker ID",
		"/libpod_parent/libpod-ID":        "podman ID",
		"/machine.slice/libpod-ID.scope/": "podman ID",
		"/a/libpod-payload-ID":            "podman ID",
		"/kubepods/burstable/podU-U/ID":   "pod U-U",
		"/../../podU-U/ID":                "pod U-U",
		"/kubepods/podHASH/ID":            "pod HASH",
		"/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_U.slice/cri-containerd-ID.scope": "pod U-U",

		"/machine.slice/libpod-conmon-ID.scope": " ",
		"/system.slice/docker.service":          " ",
		"/slurm/ID":                             " ",
		"/docker/IDff":                          " ",
		"/user.slice/podcast":                   " ",
	} {
		c := ContainerIn("3:cpu:/\n0::" + expand(path) + "\n")
		if got := string(c.Engine) + " " + c.ID; got != expand(want) {
			t.Errorf("%s: got %q, want %q", path, got, want)
		}
	}
}
