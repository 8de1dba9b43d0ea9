package nvidia

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quench-run/quench/internal/child"
	"github.com/quench-run/quench/internal/job"
	"github.com/quench-run/quench/internal/skips"
)

func mib(n *int64) string {
	if n == nil {
		return "?"
	}
	return fmt.Sprint(*n >> 20)
}

func TestDeviceCaptures(t *testing.T) {
	for name, c := range map[string]struct{ fields, last string }{
		"smi-csv/590-h100-gpu-idle.csv":        {gpuFields, "1: NVIDIA H100 80GB HBM3 0000:00:09.0 0/81559 "},
		"smi-csv/590-h100-gpu-load.csv":        {gpuFields, "1: NVIDIA H100 80GB HBM3 0000:00:09.0 19818/81559 "},
		"smi-csv/590-h100-mig-gpu-idle.csv":    {gpuFields, "1: NVIDIA H100 80GB HBM3 0000:00:09.0 59/81559 "},
		"smi-csv/gb10-unified-memory.csv":      {gpuFields, "1: NVIDIA GB10  ?/? "},
		"smi-csv/2016-titanx-gpu-nounits.csv":  {"index,uuid,name,temperature,utilization.gpu,memory.used,memory.total", "8: GeForce GTX TITAN X  6442/12206 "},
		"smi-csv/old-not-supported.csv":        {"memory.total,free,index,temperature,memory.used,a,b", "1:   ?/2004 "},
		"simulated/550-gpu-lost-exit0.csv":     {gpuFields, "2: NVIDIA A100-SXM4-40GB 0000:0f:00.0 ?/? GPU is lost"},
		"simulated/550-gpu-requires-reset.csv": {gpuFields, "2: NVIDIA A100-SXM4-40GB 0000:0f:00.0 ?/? GPU requires reset"},
		"simulated/550-gpu-no-permission.csv":  {gpuFields, "2: NVIDIA A100-SXM4-40GB 0000:0f:00.0 ?/? "},
	} {
		t.Run(name, func(t *testing.T) {
			devices := parseGPUs(skips.Capture(t, "gpu/"+name), c.fields)
			d := devices[len(devices)-1]
			if got := fmt.Sprintf("%d: %s %s %s/%s %s", len(devices), d.Name, d.Bus, mib(d.Used), mib(d.Total), d.Problem); got != c.last {
				t.Errorf("got %q, want %q", got, c.last)
			}
		})
	}
}

func TestProcessCaptures(t *testing.T) {
	for name, want := range map[string]string{
		"smi-csv/590-h100-apps-idle.csv":          "true",
		"smi-csv/590-h100-apps-load.csv":          "true 11327:2566 11328:1542 11345:15690",
		"smi-csv/590-h100-mig-apps-load.csv":      "true 21180:2296 21181:1272 21198:7484",
		"smi-csv/595-rtx4080s-apps-desktop.csv":   "true 2165:25 5022:503 5021:360",
		"smi-csv/591-windows-apps-na.csv":         "true 12444:? 15076:? 2056:? 12332:?",
		"simulated/470-apps-placeholder-rows.csv": "false",
		"simulated/550-apps-comma-newline.csv":    "false 4001:1024 4002:2048 4004:512 4003:4",
	} {
		t.Run(name, func(t *testing.T) {
			devices := []job.Device{{UUID: "GPU-00000000-0000-0000-0000-000000000000"}}
			if strings.HasPrefix(name, "simulated") {
				devices[0].UUID = "GPU-12345678-1234-1234-1234-123456780000"
			}
			addClients(devices, skips.Capture(t, "gpu/"+name))
			got := fmt.Sprint(devices[0].Listed)
			for _, client := range devices[0].Clients[:min(4, len(devices[0].Clients))] {
				got += fmt.Sprintf(" %d:%s", client.PID, mib(client.Bytes))
			}
			if got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}

func TestErrorCaptures(t *testing.T) {
	for name, want := range map[string]string{
		"smi-errors/550-no-driver.txt":          "couldn't communicate",
		"smi-errors/550-no-library.txt":         "libnvidia-ml.so",
		"smi-errors/device-handle-spaced.txt":   "GPU is lost",
		"smi-errors/device-handle-unspaced.txt": "GPU is lost",
		"simulated/550-version-mismatch.txt":    "version mismatch",
		"simulated/550-unknown-field.txt":       "not a valid field",
	} {
		t.Run(name, func(t *testing.T) {
			output := skips.Capture(t, "gpu/"+name)
			err := failure(child.Result{Stdout: output, Code: 9})
			if !strings.Contains(err.Error(), want) || errors.Is(err, errLost) != (want == "GPU is lost") || len(parseGPUs(output, gpuFields)) > 0 {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestPlacementCapture(t *testing.T) {
	got := parsePlacement(string(skips.Capture(t, "gpu/proc/information-l4.txt")))
	if got != (placement{"GPU-a0000001-aaaa-4aaa-8aaa-000000000001", "0000:70:00.0", "0"}) {
		t.Errorf("got %+v", got)
	}
}

func TestNodesFollowMinorsAndWSLIsFoundOffThePath(t *testing.T) {
	root := t.TempDir()
	for path, text := range map[string]string{
		"dev/dxg":                               "",
		"proc/driver/nvidia/gpus/a/information": "Model: A\nGPU UUID: \t GPU-a\nDevice Minor: \t 2\n",
		"proc/driver/nvidia/gpus/b/information": "Model: B\nBus Location: \t 0000:0f:00.0\nDevice Minor: \t 0\n",
		"usr/lib/wsl/lib/nvidia-smi": "#!/bin/sh\necho 'WARNING: infoROM is corrupted'\ncase $1 in --query-gpu*) for g in '0, GPU-a, 0:07' '1, GPU-b, 00000000:0F:00.0' '2, GPU-c, 0:11'; " +
			"do echo \"$g, 1, 2, 3, X\"; done; esac\n",
	} {
		path = filepath.Join(root, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o755)); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("PATH", root)
	devices, err := New(root, new(child.Runner)).Read(context.Background())
	got := ""
	for _, d := range devices {
		got += fmt.Sprint(d.Nodes, d.Listed, d.Reaches("/dev/dxg"))
	}
	if want := "[/dev/nvidia2] true true[/dev/nvidia0] true true[/dev/nvidia2] true true"; err != nil || got != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func FuzzCSV(f *testing.F) {
	f.Add([]byte("0, GPU-a, 00000000:07:00.0, 4096, 40960, 3, A100\r\n"), []byte("GPU-a, 12, 100 MiB\nGPU-a, [N/A], [N/A]\n"))
	f.Add([]byte("index, uuid\n1, [N/A]\n"), []byte("pid\n99999999999999999999\n"))
	f.Fuzz(func(t *testing.T, gpus, apps []byte) {
		devices := parseGPUs(gpus, gpuFields)
		addClients(devices, apps)
		for _, d := range devices {
			if d.Index < 0 || d.Used != nil && *d.Used < 0 || d.Listed && d.Problem != "" {
				t.Errorf("got %+v", d)
			}
			for _, client := range d.Clients {
				if client.PID < 0 || client.Bytes != nil && *client.Bytes < 0 {
					t.Errorf("got %+v", client)
				}
			}
		}
	})
}

func TestVersionCapture(t *testing.T) {
	if got := parseVersion(string(skips.Capture(t, "gpu/proc/version-384.txt"))); got != "384.98" {
		t.Errorf("got %q", got)
	}
}
