<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite failures="0" errors="1" skipped="5" name="gate (simulated)" tests="15">
    <testcase classname="gate.capacity" name="Capacity">
      <error message="baseline 4, candidate 4, ratio 1.00, interval 0.64 to 1.57, limit 0.94." />
    </testcase>
    <testcase classname="gate.knee" name="Knee">
      <skipped message="The baseline's p99 shows no knee." />
    </testcase>
    <testcase classname="gate.ttft" name="p99 TTFT">
      <system-out>baseline 115 ms, candidate 115 ms, ratio 1.00, interval 1.00 to 1.00, limit 1.15. From 4 pairs of runs of one plan.</system-out>
    </testcase>
    <testcase classname="gate.itl" name="p99 ITL">
      <system-out>baseline 72.2 ms, candidate 72.2 ms, ratio 1.00, interval 1.00 to 1.00, limit 1.15. From 4 pairs of runs of one plan.</system-out>
    </testcase>
    <testcase classname="gate.e2e" name="p99 E2E">
      <system-out>baseline 245 ms, candidate 245 ms, ratio 1.00, interval 1.00 to 1.00, limit 1.15. From 4 pairs of runs of one plan.</system-out>
    </testcase>
    <testcase classname="gate.queue" name="p99 queue time">
      <system-out>baseline 77.4 ms, candidate 77.4 ms, ratio 1.00, interval 1.00 to 1.00, limit 1.15. From 4 pairs of runs of one plan. The ratio is of each with the baseline's p99 TTFT added.</system-out>
    </testcase>
    <testcase classname="gate.errors" name="Failed requests">
      <system-out>baseline 0%, candidate 0%, ratio -, interval +0.0% to +0.0%, limit +0.5%. From 4 pairs of runs of one plan.</system-out>
    </testcase>
    <testcase classname="gate.slo" name="ttft:p90=200ms">
      <system-out>baseline 0%, candidate 0%, ratio -, interval -, limit -. 0 of 115 missed, and 11 may.</system-out>
    </testcase>
    <testcase classname="gate.slo" name="ttft:p90=200ms for chat">
      <system-out>baseline 0%, candidate 0%, ratio -, interval -, limit -. 0 of 115 missed, and 11 may.</system-out>
    </testcase>
    <testcase classname="gate.slo" name="ttft:p90=200ms for batch">
      <skipped message="0 of 0 missed, and 1 may." />
    </testcase>
    <testcase classname="gate.squeeze" name="Short requests behind long ones">
      <skipped message="No streamed prompt is twice the median." />
    </testcase>
    <testcase classname="gate.tokens" name="Output tokens">
      <system-out>baseline 5.16, candidate 5.16, ratio 1.00, interval 1.00 to 1.00, limit 0.98. From 4 pairs of runs of one plan.</system-out>
    </testcase>
    <testcase classname="gate.cache" name="Prefix cache hits">
      <system-out>baseline 0%, candidate 0%, ratio -, interval +0.0% to +0.0%, limit +5.0%. From 4 pairs of runs of one plan.</system-out>
    </testcase>
    <testcase classname="gate.cold_start" name="Cold start">
      <skipped message="Both must be found cold: start them with --wait." />
    </testcase>
    <testcase classname="gate.overload" name="Overload is refused">
      <skipped message="Neither side refuses it. --require overload makes that a failure." />
    </testcase>
  </testsuite>
</testsuites>
