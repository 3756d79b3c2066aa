schema: 1
name: wormhole-n150
description: 'Tenstorrent Wormhole n150: the 8 x 8 Tensix cores that an operation
  may use'
cores: 64
resident: 1
dispatch_domains: 1
clock: 1 GHz
clock_droop: 0 %/PFLOPS
memories:
  L1: {holds: scratch, capacity: 1464 KiB, reserved: 100 kB}
units:
  matrix:
    kind: matrix
    rates: {matmul: 2048 FLOP/cycle, matmul/lofi: 4096 FLOP/cycle, matmul/hifi2: 2048
        FLOP/cycle, matmul/hifi3: 1365.33 FLOP/cycle, matmul/hifi4: 1024 FLOP/cycle,
      matmul/fp32: 1024 FLOP/cycle}
    shape: [8, 16, 16]
    mode_shapes: {}
    instruction: matmul
    reaches: []
    shared_by: 1
  vector:
    kind: vector
    rates: {matmul/fma: 64 FLOP/cycle, alu: 128 FLOP/cycle, exp: 14.6 FLOP/cycle,
      exp/exact: 13.7 FLOP/cycle}
    shape: [1, 1, 1]
    mode_shapes: {}
    instruction: matmul
    reaches: []
    shared_by: 1
port: {bandwidth: 32 B/cycle, request: 37 cycles}
caches: {}
dram:
  capacity: 12 GiB
  bandwidth: 288 GB/s
  efficiency: 0.93
  latency: 400 ns
  latency_rise: 0.0
  page: [32, 32]
  lockstep: 0.0
noc:
  size: [10, 12]
  columns: [1, 2, 3, 4, 6, 7, 8, 9]
  rows: [1, 2, 3, 4, 5, 7, 8, 9]
  banks:
  - [0, 11]
  - [0, 1]
  - [0, 5]
  - [0, 7]
  - [5, 1]
  - [5, 11]
  - [5, 2]
  - [5, 9]
  - [5, 8]
  - [5, 3]
  - [5, 5]
  - [5, 7]
  reads: +x+y
  writes: -y-x
  link: 32 B/cycle
  multicast: 22 B/cycle
  packet: 8 KiB
  hop: 9 cycles
  message: 330 cycles
  contended_efficiency: 0.7
overheads: {launch: 1.1 us, graph: 0 ns, host: 0 ns}
sources:
- basis: published
  cite: docs.tenstorrent.com/aibs; github.com/tenstorrent/tt-metal, tt_metal/soc_descriptors
  figures: [cores, clock, memories, dram, noc]
- basis: published
  cite: github.com/tenstorrent/tt-metal, tech_reports/matrix_engine
  figures: [units]
- basis: published
  cite: github.com/tenstorrent/tt-isa-documentation, WormholeB0/NoC
  figures: [port.bandwidth, noc.reads, noc.writes, noc.link, noc.packet, noc.hop]
- basis: measured
  cite: github.com/tenstorrent/tt-low-level-documentation, data_movement_doc; tt-isa-documentation,
    DRAMTile
  figures: [port.request, dram.efficiency, dram.latency, noc.multicast, noc.message]
- basis: fitted
  cite: to the 64-core interleaved reads in github.com/tenstorrent/tt-low-level-documentation
  figures: [noc.contended_efficiency]
- basis: assumed
  cite: Blackhole's exp cost and reserved base; the fused-off row is the last; a launch
    of about a microsecond
  figures: [units.vector.rates.exp, units.vector.rates.exp/exact, memories.L1.reserved,
    noc.rows, overheads]
pinned: []
