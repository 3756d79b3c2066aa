/* Single-query attention in FP32: the operational normal form of arXiv:2607.19456, in OpenACC.
 *
 * Gangs take keys, and vector lanes take the last axis, so neighbouring lanes touch neighbouring floats.
 * Without an accelerator the loops run in the order written.
 */
#include <float.h>
#include <math.h>
#include <stdint.h>

/* Every access by vector lanes goes through AT, so that a build with MOA_WATCH can report its offset. */
#ifdef MOA_WATCH
void (*moa_watch)(const char *array, int64_t offset);
#define AT(array, offset) (array)[moa_watch(#array, offset), offset]
#else
#define AT(array, offset) (array)[offset]
#endif

/* gamma: the row-major offset of <i, j> in a shape <_, width>, and of <h, i, j> in <_, rows, width>. */
#define GAMMA2(i, j, width) ((i) * (width) + (j))
#define GAMMA3(h, i, j, rows, width) GAMMA2(GAMMA2(h, i, rows), j, width)

/* q is <h_q, d_k>, k <h_kv, n, d_k>, v <h_kv, n, d_v> and out <h_q, d_v>. s and e are room for n floats each. */
void moa_decode(const float *restrict q, const float *restrict k, const float *restrict v, float *restrict out,
                float *restrict s, float *restrict e,
                int64_t h_q, int64_t h_kv, int64_t n, int64_t d_k, int64_t d_v, float scale)
{
    #pragma acc data copyin(q[0:h_q * d_k], k[0:h_kv * n * d_k], v[0:h_kv * n * d_v]) \
                     copyout(out[0:h_q * d_v]) create(s[0:n], e[0:n])
    for (int64_t h = 0; h < h_q; h++) {
        const int64_t slab = h / (h_q / h_kv); /* psi-selection: a group's heads index the same K and V */

        float top = -FLT_MAX;
        #pragma acc parallel loop gang reduction(max:top) present(q[0:h_q * d_k], k[0:h_kv * n * d_k], s[0:n])
        for (int64_t l = 0; l < n; l++) {
            float dot = 0.0f;
            #pragma acc loop vector reduction(+:dot)
            for (int64_t j = 0; j < d_k; j++)
                dot += AT(q, GAMMA2(h, j, d_k)) * AT(k, GAMMA3(slab, l, j, n, d_k));
            const float score = dot * scale;
            s[l] = score;
            top = score > top ? score : top;
        }

        float total = 0.0f;
        #pragma acc parallel loop gang reduction(+:total) present(s[0:n], e[0:n])
        for (int64_t l = 0; l < n; l++) {
            e[l] = expf(s[l] - top);
            total += e[l];
        }
        const float inverse = total == 0.0f ? 0.0f : 1.0f / total;

        #pragma acc parallel loop gang present(out[0:h_q * d_v])
        for (int64_t d = 0; d < d_v; d++)
            out[GAMMA2(h, d, d_v)] = 0.0f;

        #pragma acc parallel loop gang present(e[0:n], v[0:h_kv * n * d_v], out[0:h_q * d_v])
        for (int64_t l = 0; l < n; l++) {
            const float weight = e[l] * inverse;
            #pragma acc loop vector
            for (int64_t d = 0; d < d_v; d++) {
                const float term = weight * AT(v, GAMMA3(slab, l, d, n, d_v));
                #pragma acc atomic update
                AT(out, GAMMA2(h, d, d_v)) += term;
            }
        }
    }
}
