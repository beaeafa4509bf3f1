/* The stand-in's driver types. Its few calls come through cudaGetDriverEntryPointByVersion. */
#ifndef CUDA_HOST_DRIVER_H
#define CUDA_HOST_DRIVER_H

enum CUresult { CUDA_SUCCESS };
typedef int CUdevice;
typedef struct CUctx_st *CUcontext;

#endif
