package structure

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const internal = "github.com/quench-run/quench/internal/"

// source is one file that is no test.
type source struct {
	// pkg is its folder beneath internal.
	pkg, path string
	*ast.File
}

func sources(t *testing.T) (all []source) {
	err := filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
		path = strings.TrimPrefix(path, "../")
		all = append(all, source{filepath.Dir(path), path, file})
		return err
	})
	if err != nil || len(all) == 0 {
		t.Fatalf("found %d files: %v", len(all), err)
	}
	return all
}

func (s source) imports() (paths []string) {
	for _, spec := range s.Imports {
		path, _ := strconv.Unquote(spec.Path.Value)
		paths = append(paths, path)
	}
	return paths
}

func (s source) within(pkgs ...string) bool {
	return slices.ContainsFunc(pkgs, func(pkg string) bool { return strings.HasPrefix(s.pkg+"/", pkg+"/") })
}

// layer counts from the bottom. A package is in the layer of its nearest listed folder.
func layer(pkg string) int {
	layers := [][]string{
		{"job", "pattern", "bounded", "paths", "skips", "structure"},
		{"child", "cgroup", "control", "textfile"},
		{"records", "claims", "reserve"},
		{"attribute", "judge", "observe", "engines", "config", "report", "service", "sandbox", "actor"},
		{"host", "authority"},
		{"diagnose", "fleet", "launch", "ledger"},
		{"stop", "recovery"},
		{"plan"},
		{"runs", "consult", "ezpz", "containers", "engine"},
		{"authority/all", "top"},
		{"cli"},
	}
	for ; pkg != "."; pkg = filepath.Dir(pkg) {
		if i := slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, pkg) }); i >= 0 {
			return i
		}
	}
	return -1
}

// The engine shares a layer with the owners, so it can name none of them.
func TestImportsRunDownOnly(t *testing.T) {
	top := func(pkg string) string { return strings.Split(pkg, "/")[0] }
	for _, s := range sources(t) {
		if layer(s.pkg) < 0 {
			t.Errorf("%s is in no layer", s.pkg)
		}
		for _, path := range s.imports() {
			pkg, ours := strings.CutPrefix(path, internal)
			sibling := top(pkg) == top(s.pkg) && layer(pkg) == layer(s.pkg)
			if ours && layer(pkg) >= layer(s.pkg) && !sibling {
				t.Errorf("%s imports %s", s.path, pkg)
			}
		}
	}
}

func TestOnlyOnePackageKnowsEachOfThese(t *testing.T) {
	users := map[string][]string{
		internal + "authority/": {"authority", "cli"},
		internal + "observe":    {"observe", "host"},
		internal + "host/sim":   {},
		internal + "sandbox":    {"actor"},
		// These query the terminal at start-up, which every command would pay for.
		"github.com/charmbracelet/bubbletea": {},
		"charm.land/lipgloss/v2/compat":      {},
	}
	for _, s := range sources(t) {
		for _, path := range s.imports() {
			for prefix, allowed := range users {
				if strings.HasPrefix(path, prefix) && !s.within(allowed...) {
					t.Errorf("%s imports %s", s.path, path)
				}
			}
		}
	}
}

func TestOnlyStopSignalsAJob(t *testing.T) {
	// The supervisor and the runner of helpers signal only their own children, and themselves.
	users := map[string][]string{
		"Signals":         {"stop", "host"},
		"syscall.Kill":    {"host", "child", "launch", "sandbox"},
		"unix.Kill":       {"host", "actor"},
		"PidfdSendSignal": {"host"},
	}
	seen := 0
	for _, s := range sources(t) {
		ast.Inspect(s.File, func(node ast.Node) bool {
			selector, ok := node.(*ast.SelectorExpr)
			if !ok {
				return true
			}
			for _, name := range []string{selector.Sel.Name, nameOf(selector)} {
				allowed, guarded := users[name]
				if guarded {
					seen++
				}
				if guarded && !s.within(allowed...) {
					t.Errorf("%s uses %s", s.path, name)
				}
			}
			return true
		})
	}
	if seen == 0 {
		t.Error("nothing signals, so these names are out of date")
	}
}

func TestOnlyJudgeWritesAReceipt(t *testing.T) {
	lists := []string{"Stopped", "Survivors", "Notes", "GPUFreed"}
	for _, s := range sources(t) {
		ast.Inspect(s.File, func(node ast.Node) bool {
			switch n := node.(type) {
			case *ast.CompositeLit:
				if nameOf(n.Type) == "job.Receipt" && len(n.Elts) > 0 && !s.within("judge", "report") {
					t.Errorf("%s makes a receipt", s.path)
				}
			case *ast.AssignStmt:
				for _, left := range n.Lhs {
					field, ok := left.(*ast.SelectorExpr)
					if !ok || s.within("judge", "report") {
						continue
					}
					outcome := field.Sel.Name == "Outcome" && !s.within("recovery", "ledger", "fleet")
					if outcome || slices.Contains(lists, field.Sel.Name) {
						t.Errorf("%s sets %s", s.path, field.Sel.Name)
					}
				}
			}
			return true
		})
	}
}

// nameOf returns "package.Name", or "" for any other expression.
func nameOf(e ast.Expr) string {
	if selector, ok := e.(*ast.SelectorExpr); ok {
		if pkg, ok := selector.X.(*ast.Ident); ok {
			return pkg.Name + "." + selector.Sel.Name
		}
	}
	return ""
}
