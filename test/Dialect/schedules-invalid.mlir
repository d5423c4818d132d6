// RUN: attn-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{a schedule needs a key_loop}}
#loop = #attn.schedule<query_tile = 8, key_tile = 8>

// -----

// expected-error @+1 {{the schedule sets key_tile twice}}
#twice = #attn.schedule<key_loop = dots, key_tile = 8, key_tile = 8>

// -----

// expected-error @+1 {{unknown schedule field 'depth'; the fields are key_loop, query_tile,}}
#unknown = #attn.schedule<key_loop = mma, depth = 8>

// -----

// expected-error @+1 {{'-8' is no value for the schedule's query_tile}}
#negative = #attn.schedule<key_loop = mma, query_tile = -8, key_tile = 8>

// -----

// expected-error @+1 {{'rows' is no value for the schedule's key_loop}}
#loop = #attn.schedule<key_loop = rows, query_tile = 8, key_tile = 8>

// -----

// expected-error @+1 {{tiles must have 1 to 1024 queries and keys, not 64 and 2048}}
#large = #attn.wgmma_schedule<query_tile = 64, key_tile = 2048>

// -----

// expected-error @+1 {{duplicate or unknown struct parameter name: ping_pong}}
#hopper = #attn.mma_schedule<query_tile = 64, key_tile = 64, ping_pong = true>
