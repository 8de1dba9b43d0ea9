package watchdog

import (
	"bytes"
	"regexp"
	"slices"
)

const (
	// A line longer than maxLine is searched in windows that overlap, so memory
	// is bounded and any match up to the overlap is found.
	maxLine = 64 << 10
	overlap = 8 << 10
	// maxSequence limits an escape sequence, in case the bytes were never meant as one.
	maxSequence = 4 << 10

	escape = 0x1b
	bell   = 0x07
)

// patterns are what lines are searched for.
type patterns struct {
	failOn, doneOn, progress []*regexp.Regexp
	// literals holds, for each pattern, the text that every match begins with. It is nil if some
	// pattern has no such text. Output that contains none of them need not be split into lines.
	literals [][]byte
}

func newPatterns(spec Spec) *patterns {
	p := &patterns{failOn: spec.FailOn, doneOn: spec.DoneOn, progress: spec.Progress, literals: [][]byte{}}
	for _, re := range slices.Concat(p.failOn, p.doneOn, p.progress) {
		prefix, _ := re.LiteralPrefix()
		if prefix == "" {
			p.literals = nil
			break
		}
		p.literals = append(p.literals, []byte(prefix))
	}
	return p
}

func (p *patterns) mayMatch(text []byte) bool {
	inText := func(literal []byte) bool { return bytes.Contains(text, literal) }
	return p.literals == nil || slices.ContainsFunc(p.literals, inText)
}

// The states of reading a terminal's escape sequences.
const (
	ground = iota
	afterEscape
	inControl
	inString
)

// lines searches one stream, however its writes are split. A carriage return
// ends a line too, as progress bars use, and colour codes are not part of it.
type lines struct {
	*patterns
	failed, done func(line string)
	progressed   func()

	state, sequence int
	previous        byte
	clean, partial  []byte
	// values has an entry for each pattern of progress.
	values []values
	// still means that nothing has been written since the last settle.
	still bool
}

func (l *lines) write(chunk []byte) {
	text := l.strip(chunk)
	l.still = false
	if first := indexEnd(text); first >= 0 {
		l.extend(text[:first])
		l.flush()
		last := max(bytes.LastIndexByte(text, '\n'), first)
		last += 1 + bytes.LastIndexByte(text[last+1:], '\r')
		if whole := text[first+1 : last+1]; l.mayMatch(whole) {
			for end := indexEnd(whole); end >= 0; end = indexEnd(whole) {
				l.search(whole[:end])
				whole = whole[end+1:]
			}
		}
		text = text[last+1:]
	}
	l.extend(text)
	l.searchUnfinished()
}

func indexEnd(text []byte) int {
	for i, c := range text {
		if c == '\n' || c == '\r' {
			return i
		}
	}
	return -1
}

func (l *lines) extend(text []byte) {
	for len(text) > 0 {
		if len(l.partial) == maxLine {
			l.searchUnfinished()
			l.searchProgress(l.partial)
			// A NUL stands for what was dropped, so that ^ does not match there.
			l.partial = append(append(l.partial[:0], 0), l.partial[maxLine-overlap:]...)
		}
		n := min(len(text), maxLine-len(l.partial))
		l.partial = append(l.partial, text[:n]...)
		text = text[n:]
	}
}

// flush ends the line in progress.
func (l *lines) flush() {
	l.search(l.partial)
	l.partial = l.partial[:0]
}

// beforeWarning cuts quench's own warning of a stall off a line. A followed file may get that through tee.
func beforeWarning(line []byte) []byte {
	line, _, _ = bytes.Cut(line, []byte(printedWarning))
	return line
}

func (l *lines) search(line []byte) {
	if len(line) == 0 || !l.mayMatch(line) {
		return
	}
	line = beforeWarning(line)
	report(line, l.failOn, l.failed, func(*regexp.Regexp) bool { return true })
	report(line, l.doneOn, l.done, func(*regexp.Regexp) bool { return true })
	l.searchProgress(line)
}

// searchUnfinished searches the line in progress. It accepts only a match that more
// text could not undo. A match of a pattern that ends in $, for example, has to wait.
func (l *lines) searchUnfinished() {
	if len(l.partial) == 0 || !l.mayMatch(l.partial) {
		return
	}
	stands := func(re *regexp.Regexp) bool { return re.Match(append(l.partial, 'x')) }
	report(l.partial, l.failOn, l.failed, stands)
	report(l.partial, l.doneOn, l.done, stands)
}

// report passes on the first match of any of these patterns that counts.
func report(line []byte, patterns []*regexp.Regexp, to func(line string), counts func(*regexp.Regexp) bool) {
	for _, re := range patterns {
		if at := re.FindIndex(line); at != nil && counts(re) {
			to(around(line, at[0]))
			return
		}
	}
}

func around(line []byte, at int) string {
	const before, after = 200, 800
	return string(line[max(at-before, 0):min(at+after, len(line))])
}

func (l *lines) searchProgress(line []byte) {
	for n, re := range l.progress {
		if at := re.FindSubmatchIndex(line); at != nil {
			l.judge(n, line, at)
		}
	}
}

// judge counts the match of the nth progress pattern that has these offsets, if its value has moved.
func (l *lines) judge(n int, line []byte, at []int) {
	if l.values == nil {
		l.values = make([]values, len(l.progress))
	}
	groups := make([][]byte, len(at)/2)
	for i := range groups {
		if start := at[2*i]; start >= 0 {
			groups[i] = line[start:at[2*i+1]]
		}
	}
	// Of several alternatives, the one that has matched may have no capture.
	if slices.ContainsFunc(groups[1:], func(group []byte) bool { return group != nil }) {
		groups = groups[1:]
	}
	if l.values[n].moved(string(bytes.Join(groups, []byte{0})), line[:at[0]], line[at[1]:]) {
		l.progressed()
	}
}

// settle counts the last match in a line that is unfinished, as a progress bar's is. One that
// reaches the end has to stay for a tick, or "step 1" would be read out of half of "step 12".
func (l *lines) settle() {
	wasStill := l.still
	l.still = true
	for n, re := range l.progress {
		for _, at := range slices.Backward(re.FindAllSubmatchIndex(l.partial, -1)) {
			if wasStill || at[1] < len(l.partial) {
				l.judge(n, l.partial, at)
				break
			}
		}
	}
}

// strip returns chunk without escape sequences, which may span writes.
func (l *lines) strip(chunk []byte) []byte {
	if l.state == ground && bytes.IndexByte(chunk, escape) < 0 {
		return chunk
	}
	l.clean = l.clean[:0]
	for _, c := range chunk {
		l.sequence++
		switch {
		case c == escape:
			l.state = afterEscape
			l.sequence = 0
		case l.state == ground || c == '\n' || c == '\r' || l.sequence > maxSequence:
			l.state = ground
			l.clean = append(l.clean, c)
		case l.state == afterEscape && c == '[':
			l.state = inControl
		case l.state == afterEscape && c == ']':
			l.state = inString
		case l.state == inControl && c == 'G' && l.toFirstColumn(): // The line is redrawn.
			l.state = ground
			l.clean = append(l.clean, '\r')
		case l.state == afterEscape && c >= '0', l.state == inControl && c >= '@', l.state == inString && c == bell:
			l.state = ground
		}
		l.previous = c
	}
	return l.clean
}

// toFirstColumn reports whether the sequence that is ending has no number, or one of 0 or 1.
func (l *lines) toFirstColumn() bool {
	return l.sequence == len("[G") || l.sequence == len("[1G") && l.previous <= '1'
}

// ignoreEndings leaves only the search for progress.
func (l *lines) ignoreEndings() {
	l.failed = func(string) {}
	l.done = func(string) {}
}

// goOnFrom takes over a stream that another search has read until now.
func (l *lines) goOnFrom(other *lines) {
	l.state = other.state
	l.sequence = other.sequence
	l.partial = other.partial
	l.values = other.values
}
