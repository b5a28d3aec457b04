package coarse

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestTimersShareOneCallAndCanBeStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const period = time.Hour
		clock, timers := New(period), make([]Timer, 4)
		var called []int
		for i := range timers {
			timers[i].Func = func() { called = append(called, i) }
			timers[i].Start(clock)
			timers[i].Start(clock)
			time.Sleep(time.Minute)
		}
		timers[0].Stop()
		timers[3].Stop()
		time.Sleep(period - 4*time.Minute)
		synctest.Wait()
		slices.Sort(called)
		if !slices.Equal(called, []int{1, 2}) {
			t.Errorf("one period after the first start, %v were called", called)
		}

		timers[1].Start(clock)
		timers[1].Stop()
		time.Sleep(period / 2)
		timers[3].Start(clock)
		time.Sleep(period / 2)
		synctest.Wait()
		if !slices.Equal(called, []int{1, 2, 3}) {
			t.Errorf("a period after a start that was taken back, %v were called", called)
		}
		if clock.timer.Stop() {
			t.Error("a clock that nobody uses still runs")
		}
	})
}
